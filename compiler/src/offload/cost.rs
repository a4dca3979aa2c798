//! The time of the host's matmuls, with and without a GPU's help.

use sinter_ir::{Graph, Op, Operation, Rows, Type, Weight, WeightShape};
use sinter_kernels::Target;

use crate::cost::weight_uses;
use crate::placement::{HOST, Speed, is_routed};

/// Within one prompt, a layer's busiest expert is taken to get e to this power times the rows of its idlest.
const SKEW: f64 = 4.0;

/// What a streamed matmul adds in launches and waits.
const STREAM_SECONDS: f64 = 30e-6;

/// Streaming starts where it saves this much of the time, since both bandwidths are guesses.
const LEAST_GAIN: f64 = 0.2;

/// Routed experts on the host: one matrix of each, or several.
#[derive(Clone, Copy)]
pub struct HostExperts {
    pub experts: u32,
    pub used: u32,
    /// Of one expert, and for one row.
    pub bytes: f64,
    pub operations: f64,
}

/// Matmuls on the host, with dense matrices as experts that every row uses.
pub(super) struct Costs {
    matmuls: Vec<HostExperts>,
    /// The bytes for each row that dense matmuls would send over the link. The host then computes none of them.
    row_bytes: Option<f64>,
}

impl HostExperts {
    /// The seconds for a step's rows on the host, and those to upload all that they use.
    pub fn seconds(&self, rows: u32, host: Speed, gpu: Speed) -> [f64; 2] {
        self.each(rows, host, gpu).fold([0.0; 2], |[a, b], [on_host, on_link]| [a + on_host, b + on_link])
    }

    /// Where the host takes the least used experts, and the link the others meanwhile.
    pub fn shared_seconds(&self, rows: u32, host: Speed, gpu: Speed) -> f64 {
        let [mut on_host, mut on_link] = [0.0, self.seconds(rows, host, gpu)[1]];
        let alone = on_link;
        let each_split = self.each(rows, host, gpu).map(|[more, less]| {
            (on_host, on_link) = (on_host + more, on_link - less);
            on_host.max(on_link)
        });
        each_split.fold(alone, f64::min)
    }

    /// Both times for each expert, from the least used.
    fn each(&self, rows: u32, host: Speed, gpu: Speed) -> impl Iterator<Item = [f64; 2]> {
        let (experts, skew) = (f64::from(self.experts), if rows == 1 { 0.0 } else { SKEW });
        let popularity = move |expert: u32| (skew * f64::from(expert) / experts).exp();
        let all: f64 = (0..self.experts).map(popularity).sum();
        (0..self.experts).map(move |expert| {
            let chance = (f64::from(self.used) * popularity(expert) / all).min(1.0);
            let used = 1.0 - (1.0 - chance).powf(rows.into());
            let further_rows = f64::from(rows) * chance - used;
            [
                used * self.bytes / host.bandwidth + further_rows * self.operations / host.operations,
                used * self.bytes / gpu.link,
            ]
        })
    }
}

impl Costs {
    pub fn of_experts(graph: &Graph, host: &Target) -> Option<Self> {
        let describe = |(matmul, weight): (&Operation, &Weight)| {
            let Type::Routing { experts, used, .. } = *graph.ty(*matmul.inputs.get(2)?) else { return None };
            Some(sized(weight, host, experts, used))
        };
        let matmuls: Vec<_> = host_matmuls(graph).filter_map(describe).collect();
        (!matmuls.is_empty()).then_some(Self { matmuls, row_bytes: None })
    }

    pub fn of_dense(graph: &Graph, host: &Target) -> Option<Self> {
        let dense: Vec<_> = host_matmuls(graph).filter(|(matmul, _)| !is_routed(matmul)).collect();
        // Only those around attention cross the link, which is about a row of the model's width for each matmul.
        let narrower = |(_, weight): &(_, &Weight)| match weight.shape {
            WeightShape::Matrices { rows, columns, .. } => f64::from(4 * rows.min(columns)),
            WeightShape::Vector { .. } => 0.0,
        };
        let row_bytes = Some(dense.iter().map(narrower).sum());
        (!dense.is_empty()).then(|| Self {
            matmuls: dense.iter().map(|(_, weight)| sized(weight, host, 1, 1)).collect(),
            row_bytes,
        })
    }

    /// The least power of two of tokens from 8 at which streaming pays, if that is below `most`.
    pub fn streaming_pays_above(&self, host: Speed, gpu: Speed, most: u32) -> Option<u32> {
        let pays = |&rows: &u32| {
            let streamed = |matmul: &HostExperts| {
                let on_gpu = f64::from(rows * matmul.used) * matmul.operations / gpu.operations;
                let on_link = match self.row_bytes {
                    Some(_) => matmul.seconds(rows, host, gpu)[1],
                    None => matmul.shared_seconds(rows, host, gpu),
                };
                STREAM_SECONDS + on_link.max(on_gpu)
            };
            let copies = f64::from(rows) * self.row_bytes.unwrap_or(0.0) / gpu.link;
            let on_host: f64 = self.matmuls.iter().map(|matmul| matmul.seconds(rows, host, gpu)[0]).sum();
            copies + self.matmuls.iter().map(streamed).sum::<f64>() < (1.0 - LEAST_GAIN) * on_host
        };
        (3..u32::BITS).map(|power| 1 << power).take_while(|&rows| rows < most).find(pays)
    }
}

fn host_matmuls(graph: &Graph) -> impl Iterator<Item = (&Operation, &Weight)> {
    let nodes =
        graph.node_ids().filter(|&node| graph.node(node).device == HOST && graph.rows(node) == Rows::Tokens);
    nodes.flat_map(|node| weight_uses(graph, node)).filter(|(operation, _)| operation.op == Op::Matmul)
}

fn sized(weight: &Weight, host: &Target, experts: u32, used: u32) -> HostExperts {
    let WeightShape::Matrices { count, rows, columns } = weight.shape else {
        unreachable!("a verified matmul has a matrix");
    };
    let bytes = sinter_kernels::weight_bytes(weight, host).unwrap_or(0) as f64;
    let operations = 2.0 * f64::from(count / experts) * f64::from(rows) * f64::from(columns);
    HostExperts { experts, used, bytes: bytes / f64::from(experts), operations }
}
