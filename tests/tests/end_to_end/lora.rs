//! A model with LoRA adapters computes what it would with their products added to its weights.

use sinter_compiler::{Adapter, Model, Options, add_adapters, compile};
use sinter_gguf::{TensorSpec, TensorType};
use sinter_runtime::{Engine, PlanFile};
use sinter_tests::cases::{self, LLAMA};
use sinter_tests::{File, Random, Shape, Storage, Tensor};

use crate::folder::Folder;
use crate::judge::Divergence;
use crate::plan::{BackEnd, Logits, run};

const SMALL: Shape = Shape {
    storage: Storage::All("F32"),
    layers: 1,
    width: 128,
    hidden: 64,
    heads: 2,
    key_heads: 1,
    ..LLAMA
};
const ALPHA: f32 = 6.0;

/// An adapter of every matrix of a float32 model. Adds its effect at `scale` to `merged`.
pub fn adapter(merged: &mut File, rank: usize, scale: f32) -> File {
    let (mut file, mut random) = (File::default(), Random::new(rank as u64));
    file.metadata.insert("general.type", "adapter");
    file.metadata
        .insert("general.architecture", merged.metadata.require::<&str>("general.architecture").unwrap());
    file.metadata.insert("adapter.type", "lora");
    file.metadata.insert("adapter.lora.alpha", ALPHA);
    for tensor in merged.tensors.iter_mut().filter(|tensor| tensor.spec.dimensions.len() > 1) {
        let (name, dimensions) = (tensor.spec.name.clone(), &tensor.spec.dimensions);
        let [columns, rows, count] =
            [0, 1, 2].map(|axis| dimensions.get(axis).map_or(1, |&length| length as usize));
        let mut factor = |suffix: &str, dimensions: [usize; 3]| {
            let numbers: Vec<f32> =
                (0..dimensions.iter().product()).map(|_: usize| random.bell() / 10.0).collect();
            let dimensions = dimensions.map(|length| length as u64).into();
            let spec = TensorSpec { name: format!("{name}.lora_{suffix}"), ty: TensorType::F32, dimensions };
            file.tensors.push(Tensor {
                spec,
                data: numbers.iter().flat_map(|number| number.to_le_bytes()).collect(),
            });
            numbers
        };
        let is_table = name == "token_embd.weight";
        let (a, b) = match is_table {
            true => (factor("a", [rank, rows, 1]), factor("b", [rank, columns, 1])),
            false => (factor("a", [columns, rank, count]), factor("b", [rank, rows, count])),
        };
        tensor.map(|index, weight| {
            let (row, column) = (index / columns, index % columns);
            let term = |k| match is_table {
                true => a[row * rank + k] * b[column * rank + k],
                false => b[row * rank + k] * a[(row / rows * rank + k) * columns + column],
            };
            weight + scale * ALPHA / rank as f32 * (0..rank).map(term).sum::<f32>()
        });
    }
    file
}

/// Of a prompt and of the single tokens after it.
fn logits(model: &File, adapters: &[(File, f32)], back_end: BackEnd) -> Logits {
    let folder = Folder::with(model);
    let open = |(index, (file, scale)): (usize, &(File, f32))| {
        folder.write(&index.to_string(), file.bytes());
        Adapter { file: Model::open_adapter(folder.path(&index.to_string())).unwrap(), scale: *scale }
    };
    let mut model = Model::open(folder.path("model.gguf")).unwrap();
    add_adapters(&mut model, &adapters.iter().enumerate().map(open).collect::<Vec<_>>()).unwrap();
    compile(&model, &Options { spec_types: Some(Vec::new()), ..back_end.options(32) }, folder.path("plan"))
        .unwrap();
    let options = sinter_runtime::Options { threads: Some(1), ..Default::default() };
    let mut engine = Engine::load(&PlanFile::open(folder.path("plan")).unwrap(), &options).unwrap();
    let ids = Random::new(3).tokens(32, SMALL.vocabulary);
    [run(&mut engine, &ids[..24], 0, 24), run(&mut engine, &ids, 24, 1)].concat()
}

fn assert_equals_merged(shape: Shape, ranks_and_scales: &[(usize, f32)], back_end: BackEnd, tolerance: f64) {
    let (base, mut merged) = (shape.file(), shape.file());
    let adapters: Vec<_> =
        ranks_and_scales.iter().map(|&(rank, scale)| (adapter(&mut merged, rank, scale), scale)).collect();
    let exact = logits(&merged, &[], BackEnd::Cranelift);
    let adapted = Divergence::new(&exact, &logits(&base, &adapters, back_end));
    let plain = Divergence::new(&exact, &logits(&base, &[], BackEnd::Cranelift));
    assert!(
        adapted.worst < tolerance && plain.median > 10.0 * tolerance,
        "{adapted:?}, and without them {plain:?}"
    );
}

#[test]
fn two_adapters_add_up_on_joined_and_reordered_matrices() {
    assert_equals_merged(
        Shape { architecture: "phi3", ..SMALL },
        &[(3, 1.0), (40, -2.0)],
        BackEnd::Cranelift,
        1e-5,
    );
}

#[test]
fn an_adapter_of_experts_runs_on_a_simulated_gpu() {
    let experts = cases::named("mixtral").shape.experts.map(|experts| sinter_tests::Experts {
        count: 2,
        used: 2,
        ..experts
    });
    assert_equals_merged(Shape { experts, ..SMALL }, &[(8, 2.0)], BackEnd::SM_90, 1e-3);
}

#[test]
fn an_adapter_that_does_not_suit_the_model_is_refused_by_name() {
    let folder = Folder::with(&SMALL.file());
    let good = adapter(&mut SMALL.file(), 4, 1.0);
    let altered = |alter: fn(&mut File)| {
        let mut file = good.clone();
        alter(&mut file);
        file
    };
    let cases: [(File, &str); 6] = [
        (SMALL.file(), "not an adapter"),
        (adapter(&mut Shape { hidden: 96, ..SMALL }.file(), 4, 1.0), "do not fit `blk.0.ffn_"),
        (adapter(&mut Shape { layers: 2, ..SMALL }.file(), 4, 1.0), "has no tensor `blk.1."),
        (altered(|file| drop(file.tensors.pop())), "lacks the other half"),
        (altered(|file| drop(file.metadata.insert("general.architecture", "qwen2"))), "qwen2"),
        (altered(|file| drop(file.metadata.insert("adapter.lora.alpha", f32::NAN))), "no finite factor"),
    ];
    let compile = "sinter compile model.gguf --dry-run --cpu-codegen cranelift";
    for (file, cause) in cases {
        folder.write("style.gguf", file.bytes());
        folder.refuses(&format!("{compile} --lora style.gguf"), &["style.gguf", cause]);
    }
    folder.write("style.gguf", good.bytes());
    folder.succeeds(&format!("{compile} --lora-scaled style.gguf:0.5,style.gguf:-1"));
    folder.refuses(&format!("{compile} --lora style.gguf --weights external"), &["--weights external"]);
    folder.refuses("sinter compile style.gguf --dry-run", &["--lora"]);
}
