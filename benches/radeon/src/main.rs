//! Compiles one WGSL file on the first Vulkan device, and prints its assembly and statistics as JSON.
//!
//! `benches/bounds` runs this with Mesa's Radeon driver, which it tells to pretend a GPU.

mod driver;
mod spirv;

use std::process::ExitCode;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn describe() -> Result<serde_json::Value> {
    let file = std::env::args_os().nth(1).ok_or("usage: radeon-assembly KERNEL.wgsl")?;
    let kernel = spirv::translate(&std::fs::read_to_string(file)?)?;
    let executable = driver::compile(&kernel)?;
    Ok(serde_json::json!({
        "workgroup_size": kernel.workgroup_size,
        "wave_size": executable.wave_size,
        "statistics": executable.statistics,
        "assembly": executable.assembly,
    }))
}

fn main() -> ExitCode {
    match describe() {
        Ok(description) => {
            println!("{description}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
