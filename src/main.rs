//! The `diffc` command.

use std::env;

fn main() -> std::process::ExitCode {
    // Outside a desktop session, Mesa's device-selection layer prints an "error" about Wayland on
    // every run. diffc ranks adapters itself, so the layer is only needed where the user steers it.
    let steering = ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"];
    if cfg!(target_os = "linux") && steering.iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
    diffc::cli::main()
}
