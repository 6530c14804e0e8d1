//! The sampler's update, for states of any number of axes. The reference is Euler's method on an equation
//! whose steps are known in closed form.

use diffc_runtime::internal::Tools;
use diffc_runtime::internal::recipe::SamplerPorts;
use serde_json::json;

use super::*;
use crate::Error;

const WIDTH: u32 = 6;
const HEIGHT: u32 = 4;
const STEPS: u32 = 4;
/// The prediction is the state times one of these: the first without guidance, and both with it.
const SLOPES: [f32; 2] = [0.5, 0.75];

fn first_state() -> Vec<f32> {
    SEEDED.uniform("state", (WIDTH * HEIGHT) as usize).collect()
}

fn instance(name: &str, body: &str) -> Instance {
    let text = format!("diffc-ir 1\nstage {name} {{\n{body}\noutput \"y\" = %y\n}}");
    Instance::new(parse(&text).unwrap().remove(0), Some((WIDTH, HEIGHT)))
}

/// An internal stage that gives its input another shape.
fn reshaping(name: &str, from: &[usize], to: &[usize]) -> Stage {
    let body = format!("%x = input \"x\" : f32{}\n%y = reshape(%x) shape={}", List(from), List(to));
    Stage { is_internal: true, ..Stage::new(vec![instance(name, &body)]) }
}

/// A stage that is sampled, whose state has the shape `item` after its batch.
fn scaling(item: &[usize]) -> Stage {
    let mut instances = Vec::new();
    for batch in [1, 2] {
        let body = format!(
            "%x = input \"x\" : f32{}
            %t = input \"t\" : f32[1]
            %slope = input \"slope\" : f32{}
            %y = mul(%x, %slope)",
            List(&[&[batch], item].concat()),
            List(&[vec![batch], vec![1; item.len()]].concat()),
        );
        let mut instance = instance("scaling", &body);
        instance.is_guided = batch == 2;
        instance.presets.insert("slope".into(), SLOPES[..batch].to_vec());
        instances.push(instance);
    }
    let ports = SamplerPorts { state: "x".into(), time: "t".into(), prediction: "y".into() };
    Stage { sampler: Some(ports), ..Stage::new(instances) }
}

/// A program that samples from [`first_state`], and shows the last state as a grey picture.
fn program(item: &[usize]) -> Program {
    let state = [&[1], item].concat();
    let picture = [1, 1, HEIGHT as usize, WIDTH as usize];
    let mut first = reshaping("first", &picture, &state);
    first.instances[0].presets.insert("x".into(), first_state());
    let mut program = Program::new("graph", vec![first, scaling(item), reshaping("last", &state, &picture)]);
    let recipe = json!({
        "sizes": [[WIDTH, HEIGHT]],
        "controls": { "guidance": { "kind": "number", "default": 1.0 } },
        "tokenizers": {},
        "sampling": {
            "default_sampler": "euler",
            "default_steps": STEPS,
            "guides": true,
            "process": { "kind": "flow", "training_steps": 1000, "shift": 1.0 },
        },
        "actions": [
            { "do": "run", "stage": "first", "inputs": {}, "outputs": { "y": "state" } },
            {
                "do": "sample",
                "stage": "scaling",
                "ports": program.stages[1].sampler,
                "inputs": {},
                "state": "state",
                "preview": { "pixels_per_element": 1 },
                "into": "state",
            },
            { "do": "run", "stage": "last", "inputs": { "x": "state" }, "outputs": { "y": "picture" } },
        ],
        "picture": "picture",
    });
    program.recipe = Some(serde_json::from_value(recipe).unwrap());
    program
}

fn compile(program: &Program) -> Result<tempfile::TempDir, Error> {
    let folder = tempfile::tempdir().unwrap();
    crate::compile(program, &Platform::portable(), Settings::default(), &folder, |_, _, _| {})?;
    Ok(folder)
}

#[test]
fn states_of_two_to_four_axes_with_and_without_guidance() {
    for item in [&[24][..], &[8, 3], &[2, 3, 4]] {
        let folder = compile(&program(item)).unwrap();
        let mut model = diffc_runtime::Model::load(folder.path()).unwrap();
        for (guidance, slopes) in [(1.0, &SLOPES[..1]), (3.0, &SLOPES[..])] {
            let mut predictions = Vec::new();
            let settings = diffc_runtime::Settings::default().guidance(guidance);
            let picture = Tools(&mut model)
                .generate_probed(&settings, &mut |outputs| predictions.push(outputs["y"].data().to_vec()))
                .unwrap();
            assert_eq!(predictions.len(), STEPS as usize);

            // Each step lowers σ by 1 / STEPS, and so multiplies the state by the same factor.
            let slope = slopes[0] + guidance * (slopes[slopes.len() - 1] - slopes[0]);
            let mut state = first_state();
            for prediction in predictions {
                assert_eq!(prediction.len(), slopes.len() * state.len());
                for (index, actual) in prediction.into_iter().enumerate() {
                    let expected = slopes[index / state.len()] * state[index % state.len()];
                    assert!((actual - expected).abs() < 1e-6, "{actual} for {expected} in {item:?}");
                }
                for value in &mut state {
                    *value *= 1.0 - slope / STEPS as f32;
                }
            }
            assert_eq!(picture.pixels.len(), state.len());
            for (&pixel, value) in picture.pixels.iter().zip(state) {
                assert!((f32::from(pixel) - 127.5 * (value + 1.0)).abs() < 0.501, "{pixel} for {value}");
            }
        }
    }
}

#[test]
fn a_sampler_that_does_not_fit_its_stage_is_an_error() {
    let mut misnamed = program(&[8, 3]);
    misnamed.stages[1].sampler.as_mut().unwrap().state = "z".into();
    assert!(matches!(compile(&misnamed), Err(Error::Internal(_))));

    let mut unguided = program(&[8, 3]);
    unguided.stages[1].instances[1].is_guided = false;
    assert!(matches!(compile(&unguided), Err(Error::Internal(_))));
}

#[test]
fn a_history_that_no_binding_holds_is_refused_with_its_figures() {
    let mut stage = scaling(&[1 << 22, 3]);
    let slots = diffc_runtime::internal::Coefficients::SLOTS as u64;
    let outcome = Platform::portable().admit(&Program::new("graph", vec![stage.clone()]));
    let Err(Error::TooLarge { stage: name, limit, needed, allowed, .. }) = outcome else {
        panic!("{outcome:?}")
    };
    assert_eq!((name.as_str(), limit), ("scaling", crate::Limit::HistoryBytes));
    assert_eq!((needed, allowed), (slots * (48 << 20), 128 << 20));

    stage.sampler = None;
    Platform::portable().admit(&Program::new("graph", vec![stage])).unwrap();
}
