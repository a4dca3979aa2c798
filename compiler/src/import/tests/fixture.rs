//! Small model files with zeros for weights, and questions about their graphs.

use std::collections::BTreeMap;

use sinter_gguf::{Metadata, Model, TensorSpec, TensorType, Value, Writer};
use sinter_ir::{Graph, Op, Operation, Type, ValueId, Weight};

use crate::import::{ImportOptions, Imported, Result, import};

pub const ARCHITECTURES: [&str; 6] = ["deepseek2", "gpt2", "llama", "qwen2", "qwen3", "qwen3moe"];

/// Two layers, 64 wide, with two heads and 8 tokens.
#[derive(Clone)]
pub struct Fixture {
    architecture: &'static str,
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, TensorSpec>,
    pub options: ImportOptions,
}

impl Fixture {
    pub fn new(architecture: &'static str) -> Self {
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", architecture);
        let common =
            Self { architecture, metadata, tensors: BTreeMap::new(), options: ImportOptions::default() }
                .key("block_count", 2)
                .key("context_length", 128)
                .key("embedding_length", 64)
                .key("feed_forward_length", 96)
                .key("attention.head_count", 2)
                .key("attention.layer_norm_rms_epsilon", 1e-5)
                .tensor("token_embd.weight", &[64, 8])
                .tensor("output_norm.weight", &[64])
                .tensor("blk.*.attn_norm.weight", &[64])
                .tensor("blk.*.attn_output.weight", &[64, 64])
                .tensor("blk.*.ffn_norm.weight", &[64]);
        match architecture {
            "gpt2" => common.gpt2(),
            "deepseek2" => common.deepseek2(),
            "qwen2" => common.attention().dense("*", "").tensor("blk.*.attn_q.bias", &[64]),
            "qwen3" => common.attention().head_norms().dense("*", ""),
            "qwen3moe" => common.attention().head_norms().experts("*").key("expert_feed_forward_length", 96),
            _ => common.attention().dense("*", ""),
        }
    }

    /// Sets a key under the architecture's name.
    pub fn key(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
        self
    }

    /// A star in the name stands for each layer.
    pub fn tensor(mut self, name: &str, dimensions: &[u64]) -> Self {
        for name in ["0", "1"].map(|layer| name.replace('*', layer)) {
            self.tensors.insert(
                name.clone(),
                TensorSpec { name, ty: TensorType::F32, dimensions: dimensions.to_vec() },
            );
        }
        self
    }

    pub fn retyped(mut self, name: &str, format: &str) -> Self {
        self.tensors.get_mut(name).unwrap().ty = TensorType::from_name(format).unwrap();
        self
    }

    /// Drops the tensors and keys whose names contain `part`.
    pub fn without(mut self, part: &str) -> Self {
        self.tensors.retain(|name, _| !name.contains(part));
        let keys: Vec<String> = self.metadata.iter().map(|(key, _)| key.to_owned()).collect();
        for key in keys.iter().filter(|key| key.contains(part)) {
            self.metadata.remove(key);
        }
        self
    }

    pub fn dense(self, layer: &str, suffix: &str) -> Self {
        self.tensor(&format!("blk.{layer}.ffn_gate{suffix}.weight"), &[64, 96])
            .tensor(&format!("blk.{layer}.ffn_up{suffix}.weight"), &[64, 96])
            .tensor(&format!("blk.{layer}.ffn_down{suffix}.weight"), &[96, 64])
    }

    /// Four experts, of which a token uses two.
    pub fn experts(self, layer: &str) -> Self {
        self.key("expert_count", 4)
            .key("expert_used_count", 2)
            .tensor(&format!("blk.{layer}.ffn_gate_inp.weight"), &[64, 4])
            .tensor(&format!("blk.{layer}.ffn_gate_exps.weight"), &[64, 96, 4])
            .tensor(&format!("blk.{layer}.ffn_up_exps.weight"), &[64, 96, 4])
            .tensor(&format!("blk.{layer}.ffn_down_exps.weight"), &[96, 64, 4])
    }

    pub fn open(&self) -> Model {
        let tensors: Vec<TensorSpec> = self.tensors.values().cloned().collect();
        let padded =
            |tensor: &TensorSpec| tensor.ty.tensor_bytes(&tensor.dimensions).unwrap().next_multiple_of(32);
        let mut file = tempfile::NamedTempFile::new().unwrap();
        Writer::new(&mut file, &self.metadata, &tensors).unwrap();
        // The data is a hole, since importing never looks at it.
        let header_bytes = file.as_file().metadata().unwrap().len();
        file.as_file().set_len(header_bytes + tensors.iter().map(padded).sum::<u64>()).unwrap();
        Model::open(&file).unwrap()
    }

    /// Whatever imports must also verify.
    pub fn import(&self) -> Result<Imported> {
        import(&self.open(), &self.options).inspect(|imported| sinter_ir::verify(&imported.graph).unwrap())
    }

    #[track_caller]
    pub fn graph(&self) -> Named {
        Named(self.import().unwrap().graph)
    }

    #[track_caller]
    pub fn assert_refused(&self, cause: &str) {
        let message = self.import().map(drop).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }

    fn attention(self) -> Self {
        self.key("attention.head_count_kv", 1)
            .tensor("blk.*.attn_q.weight", &[64, 64])
            .tensor("blk.*.attn_k.weight", &[64, 32])
            .tensor("blk.*.attn_v.weight", &[64, 32])
    }

    fn head_norms(self) -> Self {
        self.tensor("blk.*.attn_q_norm.weight", &[32]).tensor("blk.*.attn_k_norm.weight", &[32])
    }

    fn gpt2(self) -> Self {
        let biased =
            ["output_norm", "blk.*.attn_norm", "blk.*.ffn_norm", "blk.*.attn_output", "blk.*.ffn_down"];
        biased
            .iter()
            .fold(self, |fixture, stem| fixture.tensor(&format!("{stem}.bias"), &[64]))
            .key("attention.layer_norm_epsilon", 1e-5)
            .tensor("position_embd.weight", &[64, 128])
            .tensor("blk.*.attn_qkv.weight", &[64, 192])
            .tensor("blk.*.attn_qkv.bias", &[192])
            .tensor("blk.*.ffn_up.weight", &[64, 96])
            .tensor("blk.*.ffn_up.bias", &[96])
            .tensor("blk.*.ffn_down.weight", &[96, 64])
    }

    /// A latent of 128, keys of 48 plain and 64 rotated numbers, and values of 32.
    fn deepseek2(self) -> Self {
        self.key("attention.q_lora_rank", 16)
            .key("attention.kv_lora_rank", 128)
            .key("attention.key_length", 112)
            .key("attention.value_length", 32)
            .key("rope.dimension_count", 64)
            .key("leading_dense_block_count", 1)
            .key("expert_feed_forward_length", 96)
            .key("expert_shared_count", 1)
            .tensor("blk.*.attn_q_a.weight", &[64, 16])
            .tensor("blk.*.attn_q_a_norm.weight", &[16])
            .tensor("blk.*.attn_q_b.weight", &[16, 224])
            .tensor("blk.*.attn_kv_a_mqa.weight", &[64, 192])
            .tensor("blk.*.attn_kv_a_norm.weight", &[128])
            .tensor("blk.*.attn_kv_b.weight", &[128, 160])
            .dense("0", "")
            .dense("1", "_shexp")
            .experts("1")
    }
}

/// A graph whose values are looked up by name.
pub struct Named(pub Graph);

impl Named {
    #[track_caller]
    pub fn id(&self, name: &str) -> ValueId {
        let index = self.0.values().iter().position(|value| value.name == name);
        ValueId(index.unwrap_or_else(|| panic!("there is no value {name}")) as u32)
    }

    pub fn ty(&self, name: &str) -> &Type {
        self.0.ty(self.id(name))
    }

    pub fn weight(&self, name: &str) -> &Weight {
        let Type::Weight(weight) = self.ty(name) else { panic!("{name} is no weight") };
        weight
    }

    pub fn op(&self, name: &str) -> &Op {
        &self.operation(name).op
    }

    pub fn inputs(&self, name: &str) -> Vec<&str> {
        self.operation(name).inputs.iter().map(|&input| &*self.0.value(input).name).collect()
    }

    fn operation(&self, name: &str) -> &Operation {
        &self.0.node(self.0.producer(self.id(name)).unwrap()).operations[0]
    }
}
