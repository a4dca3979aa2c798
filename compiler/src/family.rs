//! A graph that is placed as a whole, and then cut into one graph for each of its entry points.

use sinter_ir::{Graph, ValueId};
use sinter_plan::{Capacity, DrafterKind, EMBED, IMAGE, LOGITS};

use crate::import::{Attached, Imported};

/// A model, with any drafter that reads its hidden states. Its entry points share their caches.
#[derive(Clone)]
pub struct Family {
    pub graph: Graph,
    /// The model itself comes first.
    pub members: Vec<Member>,
}

/// As [`Graph::pruned`] takes it.
#[derive(Clone)]
pub struct Member {
    pub role: Role,
    output: ValueId,
    kept: Vec<ValueId>,
    given: Vec<ValueId>,
}

/// What sets a graph apart from the others of its plan.
#[derive(Clone, Debug, Default)]
pub struct Role {
    /// Graphs of one family mean the same cache by the same value.
    pub family: usize,
    pub entry_point: String,
    /// What the names of its KV caches start with.
    pub prefix: String,
    /// On a GPU, its logits go where the `sample` entry point reads.
    pub is_sampled: bool,
    /// Its largest batch, if that is no prompt.
    pub most_tokens: Option<u32>,
    /// Present for an image encoder, which has limits and a part of the scratch of its own.
    pub own_capacity: Option<Capacity>,
    /// It never decodes, so it needs no programs for a few tokens.
    pub takes_whole_inputs: bool,
    /// Only drafts depend on the caches from this value on.
    pub drafts_from: Option<ValueId>,
    /// Each first cache lies in the memory of the second.
    pub aliases: Vec<(ValueId, ValueId)>,
}

impl Family {
    /// The family at `index` of its plan, with one entry point.
    pub fn alone(graph: Graph, index: usize, prefix: &str) -> Self {
        let role = Role {
            family: index,
            entry_point: format!("{prefix}{LOGITS}"),
            prefix: prefix.to_owned(),
            is_sampled: index == 0,
            ..Role::default()
        };
        let output = graph.output.expect("a verified graph has an output");
        Self { graph, members: vec![Member { role, output, kept: Vec::new(), given: Vec::new() }] }
    }

    pub fn of_embedder(graph: Graph) -> Self {
        let mut family = Self::alone(graph, 0, "");
        family.members[0].role =
            Role { entry_point: EMBED.into(), takes_whole_inputs: true, ..Role::default() };
        family
    }

    pub fn of_encoder(graph: Graph, index: usize, capacity: Capacity) -> Self {
        let mut family = Self::alone(graph, index, "");
        family.members[0].role = Role {
            family: index,
            entry_point: IMAGE.into(),
            own_capacity: Some(capacity),
            ..Role::default()
        };
        family
    }

    pub fn of_draft_model(imported: &Imported, index: usize) -> Self {
        let mut family = Self::alone(imported.graph.clone(), index, "draft.");
        family.members[0].role.drafts_from = Some(ValueId(0));
        family
    }

    /// The main family.
    pub fn with_drafter(Attached { graph, first_value, wiring }: &Attached, capacity: Capacity) -> Self {
        let mut family = Self::alone(graph.clone(), 0, "");
        let target = &mut family.members[0];
        (target.role.drafts_from, target.role.aliases) = (Some(*first_value), wiring.aliases.clone());
        target.kept.clone_from(&wiring.fed);
        let shared = Role { is_sampled: false, ..target.role.clone() };
        for (index, part) in wiring.parts.iter().enumerate() {
            let takes_blocks = index == 0 && matches!(wiring.kind, DrafterKind::Block { .. });
            let most_tokens = Some(if takes_blocks { capacity.outputs } else { capacity.limits.sequences });
            let role = Role { entry_point: part.entry_point.to_owned(), most_tokens, ..shared.clone() };
            family.members.push(Member {
                role,
                output: part.output,
                kept: part.kept.clone(),
                given: part.given.clone(),
            });
        }
        family
    }

    /// Pairs of caches that must lie on one device.
    pub fn aliases(&self) -> &[(ValueId, ValueId)] {
        &self.members[0].role.aliases
    }
}

impl Member {
    /// Its part of the family's graph, before or after placement.
    pub fn cut(&self, whole: &Graph) -> Graph {
        whole.pruned(self.output, &self.kept, &self.given)
    }
}
