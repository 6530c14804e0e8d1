//! The runtime inside an app: files from anywhere, painting without blocking, and what stays on the device.

use std::io::Cursor;
use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use diffc_runtime::internal::Tools;
use diffc_runtime::{Delivery, Error, Event, Files, Model, Painting, Progress, Settings, wgpu};

use crate::runtime::{model, settings};
use crate::stable_diffusion::{self, seeded};
use crate::support::{Sandbox, assert_within_a_level, read_png, reference};

fn diffusers_picture() -> Vec<u8> {
    read_png(&reference("defaults-ddpm.png")).1
}

/// The files of the sandbox's `out`, by their names in the artifact.
fn files(sandbox: &Sandbox) -> Vec<(String, Vec<u8>)> {
    let named = |(path, bytes): (std::path::PathBuf, _)| (path.to_str().unwrap().replace('\\', "/"), bytes);
    sandbox.tree("out").into_iter().map(named).collect()
}

/// The model in the sandbox's `out`, and a list that gets the name of each file that it opens.
fn watched_model(sandbox: &Sandbox) -> (Model, Arc<Mutex<Vec<String>>>) {
    let (root, opened) = (sandbox.path("out"), Arc::new(Mutex::new(Vec::new())));
    let list = Arc::clone(&opened);
    let open = move |name: &str| {
        list.lock().unwrap().push(name.to_owned());
        std::fs::read(root.join(name)).map(Cursor::new)
    };
    (Model::from_files(Files::from_reader(open)).unwrap(), opened)
}

fn next_event(painting: &mut Painting) -> Event {
    loop {
        match painting.poll() {
            Some(event) => return event,
            None => std::thread::sleep(std::time::Duration::from_millis(1)),
        }
    }
}

#[test]
fn a_model_paints_from_memory_and_names_a_file_that_is_lacking_or_cut() {
    let sandbox = Sandbox::new();
    drop(model(&sandbox));
    let paint = |files| Model::from_files(Files::in_memory::<String, Vec<u8>>(files))?.generate(&settings());
    let mut files = files(&sandbox);
    assert_within_a_level(&paint(files.clone()).unwrap().pixels, &diffusers_picture());

    let shard = files.iter().position(|(name, _)| name.contains("/stage-")).unwrap();
    let name = files[shard].0.clone();
    files[shard].1.pop();
    assert!(paint(files.clone()).unwrap_err().to_string().contains(&name));
    files.remove(shard);
    assert!(paint(files).unwrap_err().to_string().contains(&name));
    assert!(matches!(paint(Vec::new()), Err(Error::NotAnArtifact(_))));
}

#[test]
fn a_painting_goes_a_step_at_a_time_and_a_cancel_gives_the_model_back() {
    let sandbox = Sandbox::new();
    let mut painting = model(&sandbox).start(settings().seed(99), Delivery::default());
    while !matches!(next_event(&mut painting), Event::Progress(Progress::Sampling { done: 2, .. })) {}
    painting.cancel();
    let (model, outcome) = painting.finish();
    assert!(matches!(outcome.unwrap_err().error, Error::Cancelled));

    let mut painting = model.start(settings(), Delivery::default().previews());
    let mut steps = Vec::new();
    loop {
        match next_event(&mut painting) {
            Event::Preview(preview) => steps.push(preview.step),
            Event::Ended => break,
            _ => {}
        }
    }
    assert_eq!(steps, [1, 2, 3, 4, 5, 6, 7]);
    assert_within_a_level(&painting.finish().1.unwrap().pixels, &diffusers_picture());
}

#[test]
fn a_picture_goes_into_an_apps_buffer_if_that_can_take_it() {
    let sandbox = Sandbox::new();
    drop(model(&sandbox));
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let buffer = |size| {
        let usage = wgpu::BufferUsages::COPY_DST | wgpu::BufferUsages::MAP_READ;
        device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
    };
    let model = Model::with_device(sandbox.path("out"), &device, &queue).unwrap();

    let (model, outcome) = model.start(settings(), Delivery::default().buffer(&buffer(136))).finish();
    let failure = outcome.unwrap_err();
    assert_eq!((failure.setting.as_deref(), failure.needed), (Some("buffer"), Some(4 * 7 * 5)));

    let fitting = buffer(4 * 7 * 5);
    model.start(settings(), Delivery::default().buffer(&fitting)).finish().1.unwrap();
    queue.submit([]);
    fitting.map_async(wgpu::MapMode::Read, .., Result::unwrap);
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    assert_within_a_level(&without_alpha(&fitting.get_mapped_range(..).unwrap()), &diffusers_picture());
}

fn without_alpha(rgba: &[u8]) -> Vec<u8> {
    assert!(rgba.chunks(4).all(|pixel| pixel[3] == u8::MAX));
    rgba.chunks(4).flat_map(|pixel| &pixel[..3]).copied().collect()
}

#[test]
fn the_example_draws_each_preview_and_then_the_picture_into_its_texture() {
    let sandbox = Sandbox::new();
    let mut previews = Vec::new();
    let mut keep = |preview: diffc_runtime::Preview| previews.push(preview.pixels);
    let settings = Settings::default().steps(8).seed(7);
    let picture = model(&sandbox).paint(&settings, |_| ControlFlow::Continue(()), Some(&mut keep)).unwrap();

    let mut example =
        Command::new(Path::new(env!("CARGO_BIN_EXE_diffc")).with_file_name("examples/previews"));
    example.args(["out", "7", "5", "frames"]);
    let output = sandbox.within(example).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let frame = |name: &str| without_alpha(&read_png(&sandbox.path(&format!("frames/{name}.png"))).1);
    // The last preview may be drawn over by the picture before the app looks.
    for (index, preview) in previews[..7].iter().enumerate() {
        assert_within_a_level(&frame(&format!("step-{}", index + 1)), preview);
    }
    assert_ne!(frame("step-1"), frame("picture"));
    assert_within_a_level(&frame("picture"), &picture.pixels);
}

#[test]
fn another_size_or_guidance_uploads_no_weight_and_going_back_reads_nothing() {
    let sandbox = stable_diffusion::sandbox_with_few_layers();
    sandbox.ok(&format!("compile {} --size 16x16 --size 16x24 -o out", seeded()));
    let (mut model, opened) = watched_model(&sandbox);
    Tools(&mut model).choose_variant("hardware").unwrap();
    let first = Settings::default().prompt("a red kite!").steps(5);
    let others = [first.clone().steps(1).size(16, 24), first.clone().steps(1).guidance(1.0)];
    let take = || std::mem::take(&mut *opened.lock().unwrap());

    model.prepare(&first, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!(take().iter().filter(|name| name.contains("/stage-")).count(), 3);
    let picture = model.generate(&first).unwrap();
    for settings in &others {
        model.generate(settings).unwrap();
    }
    let names = take();
    assert!(!names.is_empty() && !names.iter().any(|name| name.contains("/stage-")), "{names:?}");

    model.generate(&others[0]).unwrap();
    assert_eq!(model.generate(&first).unwrap().pixels, picture.pixels);
    let names = take();
    assert!(names.iter().all(|name| name.contains("tokenizer")), "{names:?}");
}

#[test]
fn a_limit_that_cannot_be_kept_is_refused_before_any_weight_is_read() {
    let sandbox = stable_diffusion::sandbox("sd1");
    sandbox.ok(&format!("compile {} --size 16x16 -o out", seeded()));
    let least = sandbox.inspect("out")["least_memory_bytes"].as_u64().unwrap();
    let (mut model, opened) = watched_model(&sandbox);
    model.limit_memory(least * 9 / 10);
    let failure = model.paint(&Settings::default(), |_| ControlFlow::Continue(()), None).unwrap_err();
    assert_eq!(failure.limit, Some(least * 9 / 10));
    assert!(failure.needed > failure.limit && failure.needed <= Some(least), "{failure:?}");
    assert!(!opened.lock().unwrap().iter().any(|name| name.contains("/stage-")));
    assert_eq!(model.memory_in_use(), 0);
}
