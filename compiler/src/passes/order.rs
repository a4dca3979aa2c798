//! A topological order that survives merges, after Pearce and Kelly.
//!
//! A path between two nodes passes only through nodes ranked between them. Searching and repairing
//! that window alone keeps the cost of a merge independent of the number of layers.

use std::collections::{HashMap, HashSet};

use sinter_ir::{Graph, NodeId};

pub struct Order {
    ranks: HashMap<NodeId, usize>,
}

/// Nodes that can become one, and the nodes ranked among them that must move aside. Each list is
/// in order of rank.
pub struct Contraction {
    pub parts: Vec<NodeId>,
    ancestors: Vec<NodeId>,
    descendants: Vec<NodeId>,
}

impl Order {
    pub fn new(schedule: &[NodeId]) -> Self {
        Self { ranks: schedule.iter().copied().zip(0..).collect() }
    }

    /// `None` if merging `parts` would make a cycle.
    pub fn contraction(&self, graph: &Graph, parts: &[NodeId]) -> Option<Contraction> {
        let parts = self.sorted(parts.iter().copied());
        let ancestors = self.reach(&parts, |node| graph.predecessors(node));
        let descendants = self.reach(&parts, |node| graph.successors(node));
        ancestors.is_disjoint(&descendants).then(|| Contraction {
            parts,
            ancestors: self.sorted(ancestors),
            descendants: self.sorted(descendants),
        })
    }

    /// Deals the same ranks out again: the lowest to the ancestors and the highest to the
    /// descendants, so that none of them passes a node that the search did not reach.
    pub fn contract(&mut self, contraction: Contraction, merged: NodeId) {
        let Contraction { parts, ancestors, descendants } = contraction;
        let moved = parts.iter().chain(&ancestors).chain(&descendants);
        let mut ranks: Vec<usize> = moved.filter_map(|node| self.ranks.remove(node)).collect();
        ranks.sort_unstable();
        self.ranks.extend(ancestors.into_iter().chain([merged]).zip(ranks.iter().copied()));
        self.ranks.extend(descendants.into_iter().rev().zip(ranks.into_iter().rev()));
    }

    /// The other nodes that `parts` lead to without leaving their window of ranks.
    fn reach<I>(&self, parts: &[NodeId], neighbours: impl Fn(NodeId) -> I) -> HashSet<NodeId>
    where
        I: Iterator<Item = NodeId>,
    {
        let window = self.ranks[&parts[0]]..self.ranks[&parts[parts.len() - 1]];
        let mut reached = HashSet::new();
        let mut stack = parts.to_vec();
        while let Some(node) = stack.pop() {
            let inside = |next: &NodeId| window.contains(&self.ranks[next]) && !parts.contains(next);
            stack.extend(neighbours(node).filter(|next| inside(next) && reached.insert(*next)));
        }
        reached
    }

    fn sorted(&self, nodes: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        let mut nodes: Vec<NodeId> = nodes.into_iter().collect();
        nodes.sort_by_key(|node| self.ranks[node]);
        nodes
    }
}
