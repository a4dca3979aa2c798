//! Checks an image encoder, whose entry point has limits of its own.

use super::Checked;
use crate::{Element, IMAGE, IMAGE_ROWS, Manifest, Port, Region, RowCount};

impl Manifest {
    pub(super) fn validate_vision(&self) -> Checked {
        let entry_point = self.entry_points.iter().find(|entry_point| entry_point.name == IMAGE);
        let (vision, entry_point) = match (&self.vision, entry_point) {
            (None, None) => return Ok(()),
            (Some(vision), Some(entry_point)) => (vision, entry_point),
            _ => return Err("it needs both a description and an entry point".into()),
        };
        let capacity = vision.capacity();
        let own = Self {
            limits: capacity.limits,
            kv_pages: capacity.kv_pages,
            max_outputs: capacity.outputs,
            step: vision.step,
            speculation: None,
            ..self.clone()
        };
        own.validate_limits()?;
        own.validate_entry_point(entry_point, &[])?;

        let is_rows =
            |port: &Port| *port == Port::new(IMAGE_ROWS, Element::F32, RowCount::Outputs, port.columns);
        let ([program], [output]) = (&entry_point.programs[..], &entry_point.outputs[..]) else {
            return Err("it needs one program and one output".into());
        };
        require!(is_rows(output), "its output is not {IMAGE_ROWS}");
        let location = program.ports[IMAGE_ROWS];
        require!(
            location.region != Region::Scratch && location.row_bytes == 4 * u64::from(output.columns),
            "its rows do not lie side by side in a buffer"
        );
        let staged: u64 = vision.stages.iter().map(|stage| u64::from(stage.commands)).sum();
        require!(
            staged > 0 && staged == program.commands().count() as u64,
            "its stages are not its commands"
        );
        require!(vision.preparation.is_sound(), "it prepares images in an impossible way");
        require!(
            !vision.is_bidirectional || vision.rows <= self.limits.step_tokens,
            "the rows of an image fit no step"
        );
        Ok(())
    }
}
