//! Places the boxes of an acyclic graph in rows, from the top down.
//!
//! An edge that skips rows runs through a *lane*: a narrow box in each row between, which all edges
//! from one source share. Rows are ordered by the mean place of their neighbours, and boxes then
//! move as near to their neighbours as that order allows.

use std::collections::HashMap;

const GAP_ACROSS: f64 = 14.0;
const SWEEPS: usize = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rectangle {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
}

pub struct Layout {
    pub boxes: Vec<Rectangle>,
    /// For each edge, the ends of its vertical pieces. Curves join one piece to the next.
    pub routes: Vec<Vec<Piece>>,
    pub width: f64,
    pub height: f64,
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub x: f64,
    pub top: f64,
    pub bottom: f64,
}

/// A box or a lane.
#[derive(Default)]
struct Item {
    place: Rectangle,
    row: usize,
    above: Vec<usize>,
    below: Vec<usize>,
}

/// `sizes` are widths and heights. Each edge leads from a box to a later one.
pub fn layout(sizes: &[(f64, f64)], edges: &[(usize, usize)], gap_down: f64) -> Layout {
    let item = |(&(width, height), row)| Item {
        place: Rectangle { width, height, x: 0.0, y: 0.0 },
        row,
        ..Item::default()
    };
    let mut items: Vec<Item> = sizes.iter().zip(assign_rows(sizes.len(), edges)).map(item).collect();
    let paths = add_lanes(&mut items, edges);

    let mut rows = vec![Vec::new(); items.iter().map(|item| item.row + 1).max().unwrap_or(0)];
    for (index, item) in items.iter().enumerate() {
        rows[item.row].push(index);
    }
    order_rows(&mut rows, &mut items);
    straighten(&rows, &mut items);
    for path in &paths {
        align_lanes(&path[1..path.len() - 1], &rows, &mut items);
    }

    let left = items.iter().map(|item| item.place.x - item.place.width / 2.0).fold(f64::INFINITY, f64::min);
    let (mut bands, mut top) = (Vec::new(), 0.0);
    for row in &rows {
        let height = row.iter().map(|&index| items[index].place.height).fold(0.0, f64::max);
        for &index in row {
            let place = &mut items[index].place;
            place.x = (place.x - place.width / 2.0 - left).round();
            place.y = (top + (height - place.height) / 2.0).round();
        }
        bands.push((top, top + height));
        top += height + gap_down;
    }
    Layout {
        routes: paths.iter().map(|path| route(path, &items, &bands)).collect(),
        width: items.iter().map(|item| item.place.x + item.place.width).fold(0.0, f64::max),
        height: top - gap_down,
        boxes: items[..sizes.len()].iter().map(|item| item.place).collect(),
    }
}

/// Each box goes as high as it can, except that one with no inputs sits just above its first reader.
fn assign_rows(count: usize, edges: &[(usize, usize)]) -> Vec<usize> {
    let mut rows = vec![0; count];
    let mut edges = edges.to_vec();
    edges.sort_unstable();
    for &(from, to) in &edges {
        rows[to] = rows[to].max(rows[from] + 1);
    }
    for readers in edges.chunk_by(|a, b| a.0 == b.0) {
        if rows[readers[0].0] == 0 {
            rows[readers[0].0] = readers.iter().map(|&(_, to)| rows[to] - 1).min().unwrap_or(0);
        }
    }
    rows
}

/// The items that each edge passes through, its ends included.
fn add_lanes(items: &mut Vec<Item>, edges: &[(usize, usize)]) -> Vec<Vec<usize>> {
    let mut lanes = HashMap::new();
    let mut paths = Vec::new();
    for &(from, to) in edges {
        let mut path = vec![from];
        for row in items[from].row + 1..items[to].row {
            path.push(*lanes.entry((from, row)).or_insert_with(|| {
                items.push(Item { row, ..Item::default() });
                items.len() - 1
            }));
        }
        path.push(to);
        for pair in path.windows(2) {
            if !items[pair[0]].below.contains(&pair[1]) {
                items[pair[0]].below.push(pair[1]);
                items[pair[1]].above.push(pair[0]);
            }
        }
        paths.push(path);
    }
    paths
}

/// Keeps the order with the fewest crossings that any sweep reaches.
fn order_rows(rows: &mut Vec<Vec<usize>>, items: &mut [Item]) {
    let number = |row: &[usize], items: &mut [Item]| {
        for (place, &index) in row.iter().enumerate() {
            items[index].place.x = place as f64 - row.len() as f64 / 2.0;
        }
    };
    rows.iter().for_each(|row| number(row, items));
    let mut best = (usize::MAX, rows.clone());
    for sweep in 0..SWEEPS {
        for step in 0..rows.len() {
            let (row, is_down) = if sweep % 2 == 0 { (step, true) } else { (rows.len() - 1 - step, false) };
            let centre = |index: usize| {
                let neighbours = if is_down { &items[index].above } else { &items[index].below };
                let sum: f64 = neighbours.iter().map(|&other| items[other].place.x).sum();
                if neighbours.is_empty() { items[index].place.x } else { sum / neighbours.len() as f64 }
            };
            // Reversing lets later sweeps try the other order of a tie.
            if sweep % 4 >= 2 {
                rows[row].reverse();
            }
            rows[row].sort_by(|&a, &b| centre(a).total_cmp(&centre(b)));
            number(&rows[row], items);
        }
        let crossings = rows.iter().map(|row| crossings(row, items)).sum();
        if crossings < best.0 {
            best = (crossings, rows.clone());
        }
    }
    *rows = best.1;
}

fn crossings(row: &[usize], items: &[Item]) -> usize {
    let ends = |&index: &usize| items[index].below.iter().map(move |&to| (index, items[to].place.x));
    let edges: Vec<(usize, f64)> = row.iter().flat_map(ends).collect();
    let later = |(at, left): (usize, &(usize, f64))| {
        edges[at..].iter().filter(|right| right.0 != left.0 && right.1 < left.1).count()
    };
    edges.iter().enumerate().map(later).sum()
}

/// Sets the centre of each item. Within a row this is isotonic regression: items that would
/// overlap pool into a block, which goes to the mean of their wishes.
fn straighten(rows: &[Vec<usize>], items: &mut [Item]) {
    items.iter_mut().for_each(|item| item.place.x = 0.0);
    for row in (0..SWEEPS).flat_map(|_| rows.iter().chain(rows.iter().rev())) {
        let (mut offsets, mut end) = (Vec::new(), 0.0);
        let mut blocks: Vec<(f64, f64, usize)> = Vec::new();
        for &index in row {
            let item = &items[index];
            let offset = end + item.place.width / 2.0;
            end += item.place.width + GAP_ACROSS;
            offsets.push(offset);
            let mut block = (1e-6 * (item.place.x - offset), 1e-6, 1);
            for other in item.above.iter().chain(&item.below).map(|&other| &items[other]) {
                // Lanes hold on to each other, so that long edges run straight.
                let pull = if item.place.width + other.place.width == 0.0 { 4.0 } else { 1.0 };
                block = (block.0 + pull * (other.place.x - offset), block.1 + pull, 1);
            }
            while let Some(last) = blocks.pop_if(|last| last.0 / last.1 > block.0 / block.1) {
                block = (block.0 + last.0, block.1 + last.1, block.2 + last.2);
            }
            blocks.push(block);
        }
        let starts = blocks.iter().flat_map(|&(sum, pull, count)| std::iter::repeat_n(sum / pull, count));
        for ((&index, start), offset) in row.iter().zip(starts).zip(offsets) {
            items[index].place.x = start + offset;
        }
    }
}

/// Puts as many consecutive lanes on one vertical line as their neighbours leave room for.
fn align_lanes(mut lanes: &[usize], rows: &[Vec<usize>], items: &mut [Item]) {
    while let Some(&first) = lanes.first() {
        let (mut low, mut high, mut count) = (f64::NEG_INFINITY, f64::INFINITY, 0);
        for &lane in lanes {
            let row = &rows[items[lane].row];
            let at = row.iter().position(|&index| index == lane).expect("a lane is in its row");
            let limit = |&index: &usize, side: f64| {
                items[index].place.x + side * (items[index].place.width / 2.0 + GAP_ACROSS / 2.0)
            };
            let left = row[..at].last().map_or(low, |index| limit(index, 1.0).max(low));
            let right = row.get(at + 1).map_or(high, |index| limit(index, -1.0).min(high));
            if left > right && count > 0 {
                break;
            }
            (low, high, count) = (left, right, count + 1);
        }
        let x = items[first].place.x.max(low).min(high);
        lanes[..count].iter().for_each(|&lane| items[lane].place.x = x);
        lanes = &lanes[count..];
    }
}

fn route(path: &[usize], items: &[Item], bands: &[(f64, f64)]) -> Vec<Piece> {
    let centre = |index: usize| items[index].place.x + items[index].place.width / 2.0;
    let piece = |(step, &index): (usize, &usize)| {
        let (Item { place, row, above, below }, is_first) = (&items[index], step == 0);
        let (top, bottom) = bands[*row];
        if !is_first && step + 1 < path.len() {
            return Piece { x: place.x, top, bottom };
        }
        // The edges of one side of a box spread along it, in the order of their other ends.
        let (siblings, other) = if is_first { (below, path[1]) } else { (above, path[step - 1]) };
        let rank = siblings.iter().filter(|&&sibling| centre(sibling) < centre(other)).count();
        let x = (place.x + place.width * (rank + 1) as f64 / (siblings.len() + 1) as f64).round();
        if is_first {
            Piece { x, top: place.y + place.height, bottom }
        } else {
            Piece { x, top, bottom: place.y }
        }
    };
    path.iter().enumerate().map(piece).collect()
}

#[test]
fn boxes_never_overlap_and_edges_lead_down() {
    let mut state = 1_u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    for count in 2..40 {
        let sizes: Vec<_> =
            (0..count).map(|_| (40.0 + random(200) as f64, 20.0 + random(60) as f64)).collect();
        let edges: Vec<_> = (1..count).chain(count / 2..count).map(|to| (random(to), to)).collect();
        let Layout { boxes, width, height, .. } = layout(&sizes, &edges, 20.0);
        assert!(edges.iter().all(|&(from, to)| boxes[from].y + boxes[from].height < boxes[to].y));
        for (index, a) in boxes.iter().enumerate() {
            assert!(a.x >= 0.0 && a.x + a.width <= width && a.y + a.height <= height + 1.0);
            let is_apart = |b: &Rectangle| {
                a.x + a.width < b.x || b.x + b.width < a.x || a.y + a.height < b.y || b.y + b.height < a.y
            };
            assert!(boxes[..index].iter().all(is_apart));
        }
    }
}
