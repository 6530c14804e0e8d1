//! Draws pictures and previews into an app's texture or buffer.

use wgpu::TextureFormat::{Bgra8Unorm, Bgra8UnormSrgb, Rgba8Unorm, Rgba8UnormSrgb};

use crate::gpu::Gpu;
use crate::{Error, Failure};

#[derive(Clone, Debug)]
pub(crate) enum Surface {
    Texture(wgpu::Texture),
    /// It takes rows of RGBA bytes from the top, without padding.
    Buffer(wgpu::Buffer),
}

/// Rows of 8-bit pixels from the top, each of 1 to 4 channels.
pub(crate) struct Pixels<'a> {
    pub(crate) width: u32,
    pub(crate) height: u32,
    pub(crate) channels: usize,
    pub(crate) bytes: &'a [u8],
}

impl Surface {
    /// Fails unless it can take a picture of this size.
    pub(crate) fn check(&self, (width, height): (u32, u32)) -> Result<(), Failure> {
        match self {
            Self::Texture(texture) => {
                let fits = (texture.width(), texture.height()) == (width, height)
                    && [Rgba8Unorm, Rgba8UnormSrgb, Bgra8Unorm, Bgra8UnormSrgb].contains(&texture.format())
                    && texture.sample_count() == 1
                    && texture.usage().contains(wgpu::TextureUsages::COPY_DST);
                if fits {
                    return Ok(());
                }
                let problem = format!(
                    "the texture cannot take the picture; give one of {width}x{height} pixels of 8-bit RGBA or BGRA, \
                     with one sample and the usage COPY_DST"
                );
                Err(Failure::of_setting("texture", problem))
            }
            Self::Buffer(buffer) => {
                let needed = 4 * u64::from(width) * u64::from(height);
                if buffer.size() >= needed && buffer.usage().contains(wgpu::BufferUsages::COPY_DST) {
                    return Ok(());
                }
                let problem = format!(
                    "the buffer cannot take the picture; give one of at least {needed} bytes, with the usage COPY_DST"
                );
                Err(Failure { needed: Some(needed), ..Failure::of_setting("buffer", problem) })
            }
        }
    }

    /// Writes pixels, stretched to a size that has been [checked](Self::check). Whatever the app submits next sees
    /// them.
    pub(crate) fn draw(&self, gpu: &Gpu, pixels: &Pixels<'_>, size: (u32, u32)) -> Result<(), Error> {
        let mut rgba = pixels.stretched(size);
        match self {
            Self::Buffer(buffer) => gpu.write(buffer, 0, rgba.as_flattened()),
            Self::Texture(texture) => {
                if matches!(texture.format(), Bgra8Unorm | Bgra8UnormSrgb) {
                    rgba.iter_mut().for_each(|pixel| pixel.swap(0, 2));
                }
                let layout =
                    wgpu::TexelCopyBufferLayout { bytes_per_row: Some(4 * size.0), ..Default::default() };
                let extent = wgpu::Extent3d { width: size.0, height: size.1, depth_or_array_layers: 1 };
                let place = texture.as_image_copy();
                gpu.guarded(|_| gpu.queue.inner.write_texture(place, rgba.as_flattened(), layout, extent));
            }
        }
        gpu.check()
    }
}

impl Pixels<'_> {
    /// RGBA pixels at a size, each of which is the nearest of these.
    fn stretched(&self, (width, height): (u32, u32)) -> Vec<[u8; 4]> {
        let (width, height) = (width as usize, height as usize);
        let mut rgba = Vec::with_capacity(width * height);
        for y in 0..height {
            let row_start = y * self.height as usize / height * self.width as usize;
            for x in 0..width {
                let pixel = row_start + x * self.width as usize / width;
                rgba.push(match self.bytes[pixel * self.channels..][..self.channels] {
                    [red, green, blue, alpha] => [red, green, blue, alpha],
                    [red, green, blue] => [red, green, blue, u8::MAX],
                    [grey, alpha] => [grey, grey, grey, alpha],
                    [grey, ..] => [grey, grey, grey, u8::MAX],
                    [] => [0; 4],
                });
            }
        }
        rgba
    }
}
