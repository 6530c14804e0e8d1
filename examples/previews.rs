//! Paints into a texture of the app's own device, from a loop that never blocks, and saves what each frame shows.
//!
//!     cargo run --release --example previews -- site/ 512 512 frames/
//!
//! An app with a window would draw the texture where this one reads it back.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use diffc_runtime::{Delivery, Event, Model, Settings, wgpu};

const FRAME_TIME: Duration = Duration::from_millis(16);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [artifact, width, height, frames] = &arguments[..] else {
        return Err("usage: previews ARTIFACT WIDTH HEIGHT FOLDER".into());
    };
    let (width, height) = (width.parse()?, height.parse()?);
    let frames = PathBuf::from(frames);
    std::fs::create_dir_all(&frames)?;

    let (device, queue) = pollster::block_on(open_device())?;
    let texture = device.create_texture(&wgpu::TextureDescriptor {
        label: Some("picture"),
        size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: wgpu::TextureFormat::Rgba8UnormSrgb,
        usage: wgpu::TextureUsages::COPY_DST
            | wgpu::TextureUsages::COPY_SRC
            | wgpu::TextureUsages::TEXTURE_BINDING,
        view_formats: &[],
    });

    let model = Model::with_device(artifact, &device, &queue)?;
    let settings = Settings::default().size(width, height).steps(8).seed(7);
    let mut painting = model.start(settings, Delivery::default().previews().texture(&texture));
    loop {
        match painting.poll() {
            Some(Event::Preview(preview)) => {
                save(&device, &queue, &texture, &frames.join(format!("step-{}.png", preview.step)))?;
            }
            Some(Event::Ended) => break,
            Some(_) => {}
            // The rest of the app's frame goes here.
            None => std::thread::sleep(FRAME_TIME),
        }
    }
    let (_model, picture) = painting.finish();
    picture?;
    save(&device, &queue, &texture, &frames.join("picture.png"))
}

async fn open_device() -> Result<(wgpu::Device, wgpu::Queue), Box<dyn Error>> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = instance.request_adapter(&Default::default()).await?;
    // A `portable` artifact needs no feature, but is faster with these.
    let required_features = adapter.features() & (wgpu::Features::SHADER_F16 | wgpu::Features::SUBGROUP);
    Ok(adapter.request_device(&wgpu::DeviceDescriptor { required_features, ..Default::default() }).await?)
}

/// Reads the texture back, and writes it as a PNG.
fn save(
    device: &wgpu::Device,
    queue: &wgpu::Queue,
    texture: &wgpu::Texture,
    file: &Path,
) -> Result<(), Box<dyn Error>> {
    let row_bytes = 4 * texture.width();
    let stride = row_bytes.next_multiple_of(wgpu::COPY_BYTES_PER_ROW_ALIGNMENT);
    let buffer = device.create_buffer(&wgpu::BufferDescriptor {
        label: Some("frame"),
        size: u64::from(stride * texture.height()),
        usage: wgpu::BufferUsages::COPY_DST | wgpu::BufferUsages::MAP_READ,
        mapped_at_creation: false,
    });
    let layout = wgpu::TexelCopyBufferLayout { bytes_per_row: Some(stride), ..Default::default() };
    let mut encoder = device.create_command_encoder(&Default::default());
    let place = wgpu::TexelCopyBufferInfo { buffer: &buffer, layout };
    encoder.copy_texture_to_buffer(texture.as_image_copy(), place, texture.size());
    queue.submit([encoder.finish()]);
    let (sender, mapped) = std::sync::mpsc::channel();
    buffer.map_async(wgpu::MapMode::Read, .., move |outcome| drop(sender.send(outcome)));
    device.poll(wgpu::PollType::wait_indefinitely())?;
    mapped.recv()??;

    let mut pixels = Vec::new();
    for row in buffer.get_mapped_range(..)?.chunks(stride as usize) {
        pixels.extend(&row[..row_bytes as usize]);
    }
    let mut png = png::Encoder::new(std::fs::File::create(file)?, texture.width(), texture.height());
    png.set_color(png::ColorType::Rgba);
    Ok(png.write_header()?.write_image_data(&pixels)?)
}
