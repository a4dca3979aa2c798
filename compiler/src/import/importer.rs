//! The state of one import: the graph so far, and which tensors it has claimed.

use std::collections::HashSet;

use sinter_gguf::{Model, Tensor, Value};
use sinter_ir::{Binary, Builder, Graph, Op, Unary, ValueId, Weight, WeightShape, WeightSource};

use sinter_plan::{Embedding, Pooling};

use super::blocks::{Rope, pooling_of};
use super::drafters::Taps;
use super::hyperparameters::{Hyperparameters, ReadKeys, limits};
use super::parameter::{Linear, Parameter};
use super::{ImageInput, ImportError, ImportOptions, Imported, Result, unread};

/// Names of tensors and operations are given without the `blk.N.` of the current layer.
pub struct Importer<'a> {
    /// Those of the current layer.
    pub keys: Hyperparameters<'a>,
    pub options: ImportOptions,
    pub layers: u32,
    pub width: u32,
    pub vocabulary: u32,
    pub trained_context: u32,
    /// Each distinct rope so far, with its result.
    pub angles: Vec<(Rope, ValueId)>,
    pub temperature: Option<ValueId>,
    /// Those of the latest indexer.
    pub positions: Option<ValueId>,
    pub taps: Taps,
    /// Present for a model that embeds texts. Its keys and values are then packed, and it has no KV cache.
    pub pooling: Option<Pooling>,
    /// What its head has made of that.
    pub embedding: Option<Embedding>,
    pub images: Option<ImageInput>,
    /// With this residual stream, an architecture builds only the block after its last layer.
    pub mtp_input: Option<ValueId>,
    model: &'a Model,
    builder: Builder,
    /// A drafter's operations all count as one layer after those of its target.
    is_drafter: bool,
    layer: Option<u32>,
    claimed: HashSet<&'a str>,
}

impl<'a> Importer<'a> {
    pub fn new(
        model: &'a Model,
        architecture: &'a str,
        options: ImportOptions,
        read: &'a ReadKeys,
    ) -> Result<Self> {
        if model.tensors().is_empty() {
            return Err(ImportError::NoTensors);
        }
        let keys = Hyperparameters::new(model.metadata(), architecture, read)?;
        let pooling = pooling_of(model, keys, options)?;
        refuse_unsupported_features(model, keys, pooling)?;
        let layers = keys.blocks - keys.count_or_zero("nextn_predict_layers", keys.blocks - 1)?;
        Ok(Self {
            layers,
            pooling,
            images: options.images,
            ..Self::start(model, keys, options, vocabulary(model)?)?
        })
    }

    /// For an image encoder, which takes no ids and has no context.
    pub fn of_encoder(model: &'a Model, keys: Hyperparameters<'a>, options: ImportOptions) -> Result<Self> {
        static ANY_CONTEXT: [(&str, Value); 1] = [("context_length", Value::U32(limits::CONTEXT))];
        let mut keys = keys;
        keys.defaults = &ANY_CONTEXT;
        Self::start(model, keys, options, 1)
    }

    /// Adds to the graph of a target. Every block of the file counts as a layer.
    pub fn of_drafter(
        model: &'a Model,
        options: ImportOptions,
        target: &Imported,
        read: &'a ReadKeys,
    ) -> Result<Self> {
        let keys =
            Hyperparameters::new(model.metadata(), model.metadata().require("general.architecture")?, read)?;
        let mut builder = Builder::resume(target.graph.clone());
        builder.set_layer(Some(target.graph.layer_count()));
        Ok(Self { builder, is_drafter: true, ..Self::start(model, keys, options, target.vocabulary)? })
    }

    fn start(
        model: &'a Model,
        keys: Hyperparameters<'a>,
        options: ImportOptions,
        vocabulary: u32,
    ) -> Result<Self> {
        Ok(Self {
            keys,
            options,
            layers: keys.blocks,
            width: keys.required_count("embedding_length", limits::WIDTH)?,
            vocabulary,
            trained_context: keys.required_count("context_length", limits::CONTEXT)?,
            angles: Vec::new(),
            temperature: None,
            positions: None,
            model,
            taps: Taps::default(),
            mtp_input: None,
            pooling: None,
            embedding: None,
            images: None,
            builder: Builder::new(),
            is_drafter: false,
            layer: None,
            claimed: HashSet::new(),
        })
    }

    /// Runs `build` inside a layer, or outside all of them.
    pub fn within<T>(&mut self, layer: Option<u32>, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.enter(layer);
        let result = build(self);
        self.enter(outer);
        result
    }

    pub fn op(&mut self, name: &str, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        let result = self.builder.op(self.value_name(self.full_name(name)), op.clone(), inputs)?;
        self.adapt(name, &op, inputs, result)
    }

    pub fn ty(&self, value: ValueId) -> &sinter_ir::Type {
        self.builder.ty(value)
    }

    pub fn graph(&self) -> &Graph {
        self.builder.graph()
    }

    pub fn add(&mut self, name: &str, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.op(name, Op::Binary(Binary::Add), &[x, y])
    }

    pub fn mul(&mut self, name: &str, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.op(name, Op::Binary(Binary::Mul), &[x, y])
    }

    pub fn unary(&mut self, name: &str, unary: Unary, x: ValueId) -> Result<ValueId> {
        self.op(name, Op::Unary(unary), &[x])
    }

    pub fn weight(&mut self, parameter: Parameter) -> ValueId {
        self.builder.weight(self.value_name(parameter.name), parameter.weight)
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.model.tensor(&self.full_name(tensor)).is_some()
    }

    /// Insists on tensors that the shared blocks treat as optional.
    pub fn require(&self, tensors: &[&str]) -> Result<()> {
        tensors.iter().try_for_each(|tensor| self.find(tensor).map(drop))
    }

    /// Accepts the presence of a tensor that only repeats what others hold.
    pub fn ignore(&mut self, tensor: &str) {
        if let Ok(tensor) = self.find(tensor) {
            // With the tensors of its adapters.
            let names = self.model.tensors().iter().map(|other| other.name.as_str());
            let is_of_it = |rest: &str| rest.is_empty() || rest.starts_with(".lora");
            self.claimed.extend(names.filter(|name| name.strip_prefix(&tensor.name).is_some_and(is_of_it)));
        }
    }

    pub fn vector(&mut self, tensor: &str, length: u32) -> Result<Parameter> {
        self.flattened(tensor, 1, length)
    }

    /// The rows of a matrix, one after another in a vector.
    pub fn flattened(&mut self, tensor: &str, rows: u32, columns: u32) -> Result<Parameter> {
        self.flattened_array(tensor, &[columns, rows])
    }

    /// The dimensions come innermost first.
    pub fn flattened_array(&mut self, tensor: &str, dimensions: &[u32]) -> Result<Parameter> {
        let tensor = self.claim(tensor, dimensions)?;
        let length = dimensions
            .iter()
            .try_fold(1, |length: u32, &dimension| length.checked_mul(dimension))
            .ok_or_else(|| ImportError::Unsupported(format!("the size of `{}`", tensor.name)))?;
        // Vectors are cut and reordered by the element, which blocks would not survive.
        if tensor.ty.block_elements != 1 {
            return Err(ImportError::Format { tensor: tensor.name.clone(), format: tensor.ty.name });
        }
        Ok(self.parameter(tensor, WeightShape::Vector { length }))
    }

    /// As [`Self::flattened`], for a tensor of small integers.
    pub fn integers(&mut self, tensor: &str, rows: u32, columns: u32) -> Result<Parameter> {
        let tensor = self.claim_among(&["I32"], tensor, &[columns, rows])?;
        let length = rows.checked_mul(columns);
        let length =
            length.ok_or_else(|| ImportError::Unsupported(format!("the size of `{}`", tensor.name)))?;
        Ok(self.parameter(tensor, WeightShape::Vector { length }))
    }

    pub fn optional_vector(&mut self, tensor: &str, length: u32) -> Result<Option<Parameter>> {
        self.has(tensor).then(|| self.vector(tensor, length)).transpose()
    }

    pub fn matrix(&mut self, tensor: &str, rows: u32, columns: u32) -> Result<Parameter> {
        self.matrices(tensor, 1, rows, columns)
    }

    pub fn matrices(&mut self, tensor: &str, count: u32, rows: u32, columns: u32) -> Result<Parameter> {
        let tensor = self.claim(tensor, &[columns, rows, count])?;
        Ok(self.parameter(tensor, WeightShape::Matrices { count, rows, columns }))
    }

    /// A tensor by its full name, as matrices of whatever shape it has.
    pub fn whole(&mut self, tensor: &str) -> Result<Parameter> {
        self.within(None, |model| {
            let dimensions = &model.find(tensor)?.dimensions;
            let length = |axis: usize| dimensions.get(axis).map_or(1, |&length| length as u32);
            model.matrices(tensor, length(2), length(1), length(0))
        })
    }

    /// `STEM.weight`, and `STEM.scale` and `STEM.bias` if the file has them.
    pub fn linear(&mut self, stem: &str, rows: u32, columns: u32) -> Result<Linear> {
        let matrix = self.matrix(&format!("{stem}.weight"), rows, columns)?;
        let scale = self.matrix_scale(stem)?;
        Ok(Linear { matrix, scale, bias: self.optional_vector(&format!("{stem}.bias"), rows)? })
    }

    /// The one number that multiplies a matrix of narrow floats.
    pub fn matrix_scale(&mut self, stem: &str) -> Result<Option<Parameter>> {
        let name = format!("{stem}.scale");
        // Gemma 4 has a vector of this name, for its router.
        let is_number =
            self.find(&name).is_ok_and(|tensor| tensor.dimensions.iter().all(|&length| length == 1));
        is_number.then(|| self.vector(&name, 1)).transpose()
    }

    /// The rows of a matrix, where the keys do not say.
    pub fn rows_of(&self, tensor: &str) -> Result<u64> {
        Ok(self.find(tensor)?.dimensions.get(1).copied().unwrap_or(1))
    }

    pub fn full_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.to_owned(), |layer| format!("blk.{layer}.{name}"))
    }

    pub fn finish(self, logits: ValueId) -> Result<Imported> {
        let architecture = self.keys.architecture.to_owned();
        self.refuse_unused(|block| {
            block.is_none_or(|block| !(self.layers..self.keys.blocks).contains(&block))
        })?;
        let has_mtp_head = self.model.tensor(&format!("blk.{}.nextn.eh_proj.weight", self.layers)).is_some();
        let name = self.model.metadata().get::<String>("general.name")?.filter(|name| !name.is_empty());
        let name = name.as_ref().unwrap_or(&architecture).chars().take(limits::NAME_CHARACTERS);
        Ok(Imported {
            graph: self.builder.finish(logits),
            name: name.map(|character| if character.is_control() { ' ' } else { character }).collect(),
            architecture,
            vocabulary: self.vocabulary,
            trained_context: self.trained_context,
            has_mtp_head,
            embedding: self.embedding,
            warning: unread::warning(self.keys),
            taps: self.taps,
        })
    }

    /// `matters` is told the block of each tensor that has not been claimed, if it is in one.
    pub fn refuse_unused(&self, matters: impl Fn(Option<u32>) -> bool) -> Result<()> {
        let block = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok();
        let names = self.model.tensors().iter().map(|tensor| &tensor.name);
        // Ollama's files also hold encoders for images and sound, and an MTP head under other names.
        let is_elsewhere = |name: &str| ["v.", "a.", "mm.", "mtp."].iter().any(|part| name.starts_with(part));
        // These serve engines that round activations or the KV cache to narrow floats with one scale.
        let is_spare =
            |name: &str| [".input_scale", ".k_scale", ".v_scale"].iter().any(|suffix| name.ends_with(suffix));
        let unused = names.filter(|name| {
            !(is_elsewhere(name) || is_spare(name) || self.claimed.contains(name.as_str()))
                && matters(block(name))
        });
        let tensors: Vec<String> = unused.cloned().collect();
        match tensors.is_empty() {
            true => Ok(()),
            false => {
                Err(ImportError::UnusedTensors { architecture: self.keys.architecture.to_owned(), tensors })
            }
        }
    }

    /// Returns the layer that was current before.
    fn enter(&mut self, layer: Option<u32>) -> Option<u32> {
        if !self.is_drafter {
            self.builder.set_layer(layer);
        }
        self.keys = self.keys.of_layer(layer.unwrap_or(0));
        std::mem::replace(&mut self.layer, layer)
    }

    fn find(&self, tensor: &str) -> Result<&'a Tensor> {
        let name = self.full_name(tensor);
        self.model.tensor(&name).ok_or(ImportError::MissingTensor(name))
    }

    /// The dimensions come innermost first, as in the file.
    fn claim(&mut self, tensor: &str, dimensions: &[u32]) -> Result<&'a Tensor> {
        self.claim_among(&sinter_kernels::format_names(), tensor, dimensions)
    }

    fn claim_among(&mut self, formats: &[&str], tensor: &str, dimensions: &[u32]) -> Result<&'a Tensor> {
        let tensor = self.find(tensor)?;
        let expected = significant(dimensions.iter().map(|&length| length.into()).collect());
        let found = significant(tensor.dimensions.clone());
        if found != expected {
            return Err(ImportError::Shape { tensor: tensor.name.clone(), found, expected });
        }
        if !formats.contains(&tensor.ty.name) {
            return Err(ImportError::Format { tensor: tensor.name.clone(), format: tensor.ty.name });
        }
        self.claimed.insert(&tensor.name);
        Ok(tensor)
    }

    fn parameter(&self, tensor: &Tensor, shape: WeightShape) -> Parameter {
        let source = WeightSource { model: self.options.model_index, ..WeightSource::tensor(&tensor.name) };
        Parameter {
            name: tensor.name.clone(),
            weight: Weight { shape, format: tensor.ty.name.to_owned(), source },
        }
    }

    fn value_name(&self, name: String) -> String {
        if self.is_drafter { format!("draft.{name}") } else { name }
    }
}

/// Writers differ on whether they keep outer dimensions of one.
fn significant(mut dimensions: Vec<u64>) -> Vec<u64> {
    while dimensions.last() == Some(&1) {
        dimensions.pop();
    }
    dimensions
}

/// The token list decides, so that an embedding of another size fails its shape check.
fn vocabulary(model: &Model) -> Result<u32> {
    let embedding = "token_embd.weight";
    let size = match (model.metadata().value("tokenizer.ggml.tokens"), model.tensor(embedding)) {
        (Some(Value::Array(tokens)), _) => tokens.len() as u64,
        (_, Some(tensor)) => tensor.dimensions.get(1).copied().unwrap_or(1),
        (_, None) => return Err(ImportError::MissingTensor(embedding.to_owned())),
    };
    if !(1..=limits::VOCABULARY.into()).contains(&size) {
        let what = format!("a vocabulary of {size} tokens, outside 1 to {},", limits::VOCABULARY);
        return Err(ImportError::Unsupported(what));
    }
    Ok(size as u32)
}

/// These keys change what a model computes without adding a tensor that would give them away.
fn refuse_unsupported_features(model: &Model, keys: Hyperparameters, pooling: Option<Pooling>) -> Result<()> {
    let feature = if keys.get("attention.causal")? == Some(false) && pooling.is_none() {
        format!("generating with attention that is not causal (`{}`)", keys.full_name("attention.causal"))
    } else if keys.architecture != "mistral3"
        && keys.number("attention.temperature_scale")?.is_some_and(|scale| scale != 0.0)
    {
        format!("attention temperature (`{}`)", keys.full_name("attention.temperature_scale"))
    } else if model.metadata().value("prism.hadamard.version").is_some() {
        "a Hadamard rotation of the weights (`prism.hadamard.version`)".to_owned()
    } else {
        return Ok(());
    };
    Err(ImportError::Unsupported(feature))
}
