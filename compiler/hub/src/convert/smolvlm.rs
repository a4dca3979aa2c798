//! SmolVLM, whose checkpoint becomes two files: a Llama, and a projector with a SigLIP encoder.

use super::Outcome;
use super::architecture::{Architecture, Destination, lookup};
use super::json::Json;

pub const PROCESSOR_FILE: &str = "preprocessor_config.json";
const ENCODER: &str = "model.vision_model.";
const CONNECTOR: &str = "model.connector.";

const TENSORS: &[(&str, &str)] = &[
    ("embeddings.patch_embedding", "v.patch_embd"),
    ("embeddings.position_embedding", "v.position_embd"),
    ("post_layernorm", "v.post_ln"),
    ("modality_projection.proj", "mm.model.fc"),
];

const LAYER_TENSORS: &[(&str, &str)] = &[
    ("layer_norm1", "ln1"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.out_proj", "attn_out"),
    ("layer_norm2", "ln2"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
];

/// The encoder's keys, with the settings that they come from and the defaults of those.
const SIZES: [(&str, &str, u32); 6] = [
    ("embedding_length", "hidden_size", 1152),
    ("feed_forward_length", "intermediate_size", 3072),
    ("block_count", "num_hidden_layers", 12),
    ("attention.head_count", "num_attention_heads", 16),
    ("image_size", "image_size", 224),
    ("patch_size", "patch_size", 32),
];

pub fn is_described_by(config: &Json) -> bool {
    config.value["model_type"] == "idefics3" || config.value["model_type"] == "smolvlm"
}

/// That of its language model. Any other model's is returned as it is.
pub fn text_config(mut config: Json) -> Json {
    if is_described_by(&config) && config.value["text_config"].is_object() {
        let (is_tied, mut text) =
            (config.value["tie_word_embeddings"].take(), config.value["text_config"].take());
        text["tie_word_embeddings"] = is_tied;
        // These repositories leave out the settings that have Llama's defaults.
        if text["num_attention_heads"].is_null() {
            text["num_attention_heads"] = 32.into();
        }
        config.value = text;
    }
    config
}

pub fn projector(config: &Json, processor: &Json) -> Outcome<Architecture> {
    config.insist("vision_config/hidden_act", "gelu_pytorch_tanh")?;
    let mut projector = Architecture::of_projector();
    projector.set("projector_type", "idefics3");
    projector.set("has_vision_encoder", true);
    projector.set("use_gelu", true);
    for (key, setting, usual) in SIZES {
        let size = config.get(&format!("vision_config/{setting}"))?.unwrap_or(usual);
        projector.set(&format!("vision.{key}"), size);
    }
    let epsilon: f32 = config.get("vision_config/layer_norm_eps")?.unwrap_or(1e-6);
    projector.set("vision.attention.layer_norm_epsilon", epsilon);
    projector.set("vision.projection_dim", config.count("text_config/hidden_size")?);
    projector.set("vision.projector.scale_factor", config.get::<u32>("scale_factor")?.unwrap_or(2));
    projector.set("vision.preproc_image_size", processor.count("size/longest_edge")?);
    for key in ["image_mean", "image_std"] {
        projector.set(&format!("vision.{key}"), processor.require::<Vec<f32>>(key)?);
    }
    Ok(projector)
}

/// The name of a tensor within the projector's part of the checkpoint, if it lies there.
pub fn in_projector(tensor: &str) -> Option<&str> {
    tensor.strip_prefix(ENCODER).or(tensor.strip_prefix(CONNECTOR))
}

pub fn destination(tensor: &str) -> Option<Destination> {
    let Some(own) = in_projector(tensor) else { return Some(Destination::Nowhere) };
    let (path, role) = own.rsplit_once('.')?;
    let stem = match path.strip_prefix("encoder.layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, path)) => {
            format!("v.blk.{}.{}", layer.parse::<u32>().ok()?, lookup(LAYER_TENSORS, path)?)
        }
        None => lookup(TENSORS, path)?.to_owned(),
    };
    Some(Destination::Tensor { name: format!("{stem}.{role}"), expert: None })
}
