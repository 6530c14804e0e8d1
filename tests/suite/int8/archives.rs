//! IRPA archives, written here from the format's header file. Conformance has IREE's own writer.

use safetensors::Dtype;
use serde_json::json;

use super::{EXACT, Stored, sandbox, values};

const HEADER: usize = 96;

fn numbers(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().flat_map(|&number| (number as u64).to_le_bytes()).collect()
}

/// One header and its segments. A tensor of one number is a splat.
fn archive(tensors: &Stored, with_shapes: bool) -> Vec<u8> {
    let (mut table, mut metadata, mut storage) = (Vec::new(), Vec::new(), Vec::new());
    let append = |segment: &mut Vec<u8>, bytes: &[u8]| {
        segment.extend(bytes);
        numbers(&[segment.len() - bytes.len(), bytes.len()])
    };
    for (name, (dtype, shape, data)) in tensors {
        let dtype = dtype.to_string().replace('F', "float").replace('I', "int").replace('U', "uint");
        let described = format!("PYTORCH:{}", json!({ "type": "Tensor", "dtype": dtype, "shape": shape }));
        let (kind, body) = match data.len() {
            4 => (1u32, [numbers(&[4]), data.clone(), vec![0; 12], vec![4]].concat()),
            _ => (2, append(&mut storage, data)),
        };
        let name = append(&mut metadata, name.as_bytes());
        let described = append(&mut metadata, if with_shapes { described.as_bytes() } else { &[] });
        table.extend(
            [
                numbers(&[60 + body.len()]),
                kind.to_le_bytes().into(),
                numbers(&[0]),
                name,
                described,
                numbers(&[0]),
                body,
            ]
            .concat(),
        );
        table.resize(table.len().next_multiple_of(16), 0);
    }
    let (first, second) = (HEADER + table.len(), HEADER + table.len() + metadata.len());
    let header = numbers(&[
        88,
        0,
        0,
        tensors.len(),
        HEADER,
        table.len(),
        first,
        metadata.len(),
        second,
        storage.len(),
        0,
    ]);
    let mut file = [b"IRPA\0\0\0\0".to_vec(), header, table, metadata, storage].concat();
    file.resize(file.len().next_multiple_of(4096), 0);
    file
}

fn patched(mut file: Vec<u8>, at: usize, number: usize) -> Vec<u8> {
    file[at..at + 8].copy_from_slice(&numbers(&[number]));
    file
}

fn chained(first: Vec<u8>, second: Vec<u8>) -> Vec<u8> {
    let length = first.len();
    [patched(first, 16, length), second].concat()
}

#[test]
fn signed_and_unsigned_archives_with_and_without_shapes() {
    let (sandbox, listing) = sandbox("whole");
    let mut expected = None;
    for (bytes, with_shapes, flags, note) in [
        (Dtype::I8, true, "", ""),
        (Dtype::U8, true, "", ""),
        (Dtype::U8, false, "", "are unsigned"),
        (Dtype::I8, false, "", "are signed"),
        (Dtype::I8, false, " --int8-bytes signed", ""),
    ] {
        let mut first = values(&listing, bytes);
        let second = first.split_off("mid_block");
        sandbox.write("values", chained(archive(&first, with_shapes), archive(&second, with_shapes)));
        let notes = sandbox.ok(&format!("compile listing --weights values {EXACT}{flags}")).stderr;
        assert!(notes.contains(note) && notes.contains("--int8-bytes") != note.is_empty(), "{notes}");
        // Equal shards are equal weights, so one run stands for all.
        let shards = sandbox.json("out/unet/manifest.json")["shards"].clone();
        assert_eq!(&shards, expected.get_or_insert(shards.clone()), "{bytes} {with_shapes}");
    }
    assert!(sandbox.step_error("out", "int8/whole") < 0.1);

    sandbox.refuses("inspect values", &["without shapes", "--weights"]);
    sandbox.write("values", archive(&values(&listing, Dtype::U8), true));
    sandbox
        .refuses("compile listing --weights values --int8-bytes signed -o other", &["is U8", "--int8-bytes"]);
}

#[test]
fn an_unsigned_layer_without_zero_points_has_only_positive_weights() {
    let (sandbox, listing) = sandbox("mixed");
    let (mut unsigned, mut signed) = (values(&listing, Dtype::U8), values(&listing, Dtype::I8));
    let layer = "mid_block.attentions.0.transformer_blocks.0.attn1.to_k";
    signed.insert(format!("{layer}.weight:m"), (Dtype::I8, vec![64, 1], vec![0x80; 64]));
    unsigned.remove(&format!("{layer}.weight:m"));
    sandbox.ok("inspect listing --write-description model.json");
    let shards = [unsigned, signed].map(|tensors| {
        sandbox.write("values", archive(&tensors, true));
        sandbox.ok("compile model.json --weights values -o out");
        sandbox.json("out/unet/manifest.json")["shards"].clone()
    });
    assert_eq!(shards[0], shards[1]);
}

#[test]
fn damaged_archives_are_refused_by_cause() {
    let (sandbox, _) = sandbox("mixed");
    let tensors: Stored = [("conv_in.bias".into(), (Dtype::F32, vec![64], vec![0; 256]))].into();
    let (file, entry) = (archive(&tensors, true), HEADER);
    let looped =
        patched(chained(file.clone(), archive(&Stored::new(), true)), 4096 + 16, 4096usize.wrapping_neg());
    let mut external = file.clone();
    external[entry + 8] = 3;
    for (bytes, phrases) in [
        (looped, &["loop"][..]),
        (file[..300].to_vec(), &["outside the file", "300 bytes"]),
        (file[..40].to_vec(), &["outside the file"]),
        (patched(file.clone(), 16, 1 << 40), &["outside the file"]),
        (patched(file.clone(), 32, usize::MAX), &["more than"]),
        (patched(file.clone(), entry, 0), &["entry 0", "outside its table"]),
        (patched(file.clone(), entry + 60, usize::MAX), &["conv_in.bias", "outside"]),
        (patched(file.clone(), entry + 68, 128), &["conv_in.bias", "128 bytes"]),
        (chained(file.clone(), file.clone()), &["conv_in.bias", "earlier"]),
        (external, &["conv_in.bias", "external"]),
    ] {
        sandbox.write("values", bytes);
        sandbox.refuses("compile listing --weights values -o out", phrases);
    }
}
