//! Puts a graph in the text form in the place of one of a pipeline's networks.
//!
//! The pipeline is built as usual, and each instance of the stage keeps its ports. A graph's shapes are fixed, so one
//! of batch 1 runs twice where guidance needs two predictions, and one of batch 2 runs on two copies where it does not.

use std::collections::BTreeMap;

use diffc_ir::{Graph, List, Op};

use crate::models::Stage;
use crate::models::networks::blocks::Builder;
use crate::{Failure, Result};

/// Replaces each of a part's stages that some graph is named after.
pub(crate) fn replace(key: &str, stages: &mut [Stage], graphs: &[Graph]) -> Result<()> {
    let refusal = |problem: String| Failure::model(problem).with_part(key);
    for graph in graphs {
        let name = graph.stage();
        let names = Vec::from_iter(stages.iter().map(|stage| stage.name().to_owned()));
        let Some(stage) = stages.iter_mut().find(|stage| stage.name() == name) else {
            return Err(refusal(format!(
                "the graph's stage is `{name}`, but those of `{key}` are {names:?}; rename it"
            )));
        };
        for instance in &mut stage.instances {
            if !instance.tag.is_empty() {
                return Err(refusal(format!(
                    "a graph for `{name}` can take neither a ControlNet nor references"
                )));
            }
            if let Some(problem) = misfit(graph, &instance.graph) {
                return Err(refusal(format!(
                    "the graph `{name}` does not fit the pipeline: {problem}. Change the graph, or give the option `size` \
                     and the option `max_tokens` that it was written for"
                )));
            }
            instance.graph = in_place_of(graph, &instance.graph)?;
        }
        // The graph may leave any of the network's layers out.
        stage.modules.clear();
    }
    Ok(())
}

/// Whether two shapes are equal, or are so but for a batch of 1 against one of 2.
fn are_alike(given: &[usize], needed: &[usize]) -> bool {
    given == needed || given[0] + needed[0] == 3 && given[1..] == needed[1..]
}

fn misfit(graph: &Graph, own: &Graph) -> Option<String> {
    for (name, value) in graph.inputs() {
        let Some((_, given)) = own.inputs().find(|&(other, _)| other == name) else {
            return Some(format!("the pipeline gives no input {name:?}"));
        };
        let (taken, given) = (graph.shape(value), own.shape(given));
        if !are_alike(given, taken) {
            return Some(format!(
                "its input {name:?} is {}, but the pipeline gives {}",
                List(taken),
                List(given)
            ));
        }
    }
    for (name, value) in own.outputs() {
        let needed = own.shape(value);
        if !graph.outputs().any(|(other, given)| other == name && are_alike(graph.shape(given), needed)) {
            return Some(format!("it has no output {name:?} of {}", List(needed)));
        }
    }
    None
}

/// A graph with the ports of `own` that computes what `graph` does.
fn in_place_of(graph: &Graph, own: &Graph) -> Result<Graph> {
    let mut b = Builder::new(own.stage());
    let mut ports = BTreeMap::new();
    for (name, value) in own.inputs() {
        ports.insert(name, b.graph.add(own[value].clone())?);
    }
    let runs_twice =
        graph.inputs().any(|(name, value)| graph.shape(value)[0] < b.graph.shape(ports[name])[0]);
    let mut runs = Vec::new();
    for item in 0..if runs_twice { 2 } else { 1 } {
        let mut inputs = BTreeMap::new();
        for (name, value) in graph.inputs() {
            let port = ports[name];
            let input = match graph.shape(value)[0].cmp(&b.graph.shape(port)[0]) {
                std::cmp::Ordering::Less => b.range(format!("{name}.item"), port, 0, item..item + 1)?,
                std::cmp::Ordering::Equal => port,
                std::cmp::Ordering::Greater => {
                    b.op(format!("{name}.twice"), Op::Concat { axis: 0 }, &[port, port])?
                }
            };
            inputs.insert(name.to_owned(), input);
        }
        runs.push(BTreeMap::from_iter(b.inline(graph, "", &inputs)?));
    }
    for (name, value) in own.outputs() {
        let mut result = runs[0][name];
        if b.graph.shape(result)[0] < own.shape(value)[0] {
            result = b.op(name, Op::Concat { axis: 0 }, &[result, runs[runs.len() - 1][name]])?;
        }
        // Of a batch of two, the last item is the one with the prompt.
        let items = b.graph.shape(result)[0];
        result = b.range(name, result, 0, items - own.shape(value)[0]..items)?;
        b.graph.add_output(name, result);
    }
    Ok(b.graph)
}
