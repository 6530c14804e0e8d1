//! The names of an upscaler: BasicSR's, and the two that the first ESRGAN was published with.

use crate::Result;
use crate::models::naming::{Naming, Respellings, Scheme, respell};
use crate::source::Checkpoint;

/// What a training run saves a network under. Real-ESRGAN takes the moving averages where a file has both.
const PREFIXES: [&str; 11] = [
    "params_ema.",
    "params-ema.",
    "params.",
    "",
    "params_ema.module.",
    "params.module.",
    "module.",
    "model.",
    "model_state_dict.",
    "net.",
    "generator.",
];

const TRUNK: Respellings = &[
    ("body", "RRDB_trunk"),
    ("rdb1", "RDB1"),
    ("rdb2", "RDB2"),
    ("rdb3", "RDB3"),
    ("conv_body", "trunk_conv"),
    ("conv_up1", "upconv1"),
    ("conv_up2", "upconv2"),
    ("conv_up3", "upconv3"),
    ("conv_hr", "HRconv"),
];

#[derive(Debug)]
enum Spelling {
    Own,
    Trunk,
    /// Its layers are numbered straight through, those without weights too.
    Numbered {
        blocks: usize,
        doublings: usize,
    },
}

#[derive(Debug)]
struct UpscalerNaming {
    prefix: &'static str,
    spelling: Spelling,
}

pub(super) fn find(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    for prefix in PREFIXES {
        let has = |name: &str| file.has_name_starting(&format!("{prefix}{name}"));
        let rank = |name: &str| file.shape(&format!("{prefix}{name}")).map(<[usize]>::len);
        let is_compact = rank("body.0.weight") == Some(4) && rank("body.2.weight") == Some(4);
        let spelling = if has("body.0.rdb1.") || is_compact {
            Spelling::Own
        } else if has("RRDB_trunk.0.RDB1.") {
            Spelling::Trunk
        } else if has("model.1.sub.0.RDB1.") {
            let blocks = (0..).take_while(|block| has(&format!("model.1.sub.{block}.RDB1."))).count();
            let doublings = (1..).take_while(|number| has(&format!("model.{}.", 3 * number))).count();
            Spelling::Numbered { blocks, doublings }
        } else {
            continue;
        };
        return Ok(Some(Box::new(UpscalerNaming { prefix, spelling })));
    }
    Ok(None)
}

impl Naming for UpscalerNaming {
    fn scheme(&self) -> Scheme {
        Scheme(if matches!(self.spelling, Spelling::Own) { "BasicSR's" } else { "ESRGAN's" })
    }

    fn prefix(&self) -> &str {
        self.prefix
    }

    fn module(&self, module: &str) -> String {
        let path = format!("{module}.");
        let path = match self.spelling {
            Spelling::Own => path,
            Spelling::Trunk => respell(&path, TRUNK),
            Spelling::Numbered { blocks, doublings } => {
                let doubling = module.strip_prefix("conv_up").and_then(|number| number.parse::<usize>().ok());
                match (module, doubling) {
                    ("conv_first", _) => "model.0.".into(),
                    ("conv_body", _) => format!("model.1.sub.{blocks}."),
                    (_, Some(number)) => format!("model.{}.", 3 * number),
                    ("conv_hr", _) => format!("model.{}.", 3 * doublings + 2),
                    ("conv_last", _) => format!("model.{}.", 3 * doublings + 4),
                    _ => {
                        let inside = if module.contains(".conv") { "0." } else { "" };
                        respell(&path, TRUNK).replace("RRDB_trunk", "model.1.sub") + inside
                    }
                }
            }
        };
        format!("{}{path}", self.prefix)
    }
}
