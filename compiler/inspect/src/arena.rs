//! The life of each scratch buffer in one step.

use std::collections::HashMap;

use serde::Serialize;
use sinter_plan::Region;

use crate::view::View;

#[derive(Serialize)]
pub struct Buffer<'a> {
    /// Absent for a kernel's temporary.
    pub value: Option<&'a str>,
    pub device: u32,
    pub offset: u64,
    pub bytes: u64,
    /// The indexes of the first and the last node that use it.
    pub first: usize,
    pub last: usize,
}

pub fn buffers<'a>(view: &View<'a>) -> Vec<Buffer<'a>> {
    let mut buffers: Vec<Buffer> = Vec::new();
    let mut places = HashMap::new();
    for (time, launch) in view.nodes.iter().enumerate().filter_map(|(time, node)| Some((time, node.launch?)))
    {
        for argument in launch.arguments.iter().filter(|argument| argument.address.region == Region::Scratch)
        {
            let (value, device, offset) =
                (argument.value.as_deref(), argument.device, argument.address.offset);
            let place = *places.entry((value.ok_or(time), device, offset)).or_insert(buffers.len());
            if place == buffers.len() {
                buffers.push(Buffer {
                    value,
                    device,
                    offset,
                    bytes: argument.bytes,
                    first: time,
                    last: time,
                });
            }
            buffers[place].last = time;
        }
    }
    buffers
}
