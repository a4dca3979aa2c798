//! The explorer page, opened from a file in Chromium.

use std::sync::LazyLock;

use rand::distr::{Alphanumeric, SampleString};
use rand::{SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use sinter_browser::{Browser, NARROW, WIDE};
use sinter_inspect::{Layers, Selection, Stage};

use crate::command::Folder;
use crate::inspect::{hostile_inspection, small_inspection};
use crate::small_model::SmallModel;

const SCREENSHOTS: &str = env!("CARGO_TARGET_TMPDIR");

/// Twelve layers on two GPUs, with the experts of some on the host. The layers then form other sets before
/// and after fusion, and for each batch size.
const INSPECT: &str = "inspect small.gguf --cpu-codegen cranelift -ub 64 --target sim:gfx906 --target sim:gfx906 \
                       -ts 1,1 -ot blk\\.[3-8]\\.ffn_.*_exps=CPU";
const LARGEST_STEP: u32 = 64;
const SELECTED: &str = ".node[aria-selected=true]";
const FOLDED: Selection = Selection { stage: Stage::Fused, layers: Layers::Folded, tokens: None };

/// What `--format json` says of the same plan, to compare the page with.
static PLACED: LazyLock<Value> =
    LazyLock::new(|| folder().json(&format!("{INSPECT} --stage placed --format json")));

fn folder() -> Folder {
    let folder = Folder::new();
    let model = SmallModel { layers: 12, experts: Some(2), is_tied: false, ..SmallModel::PLAIN };
    model.write(&folder.0.path().join("small.gguf"));
    folder
}

fn address(folder: &Folder) -> String {
    format!("file://{}/page.html", folder.0.path().display())
}

/// Writes the page with further flags, and gives its address.
fn page(folder: &Folder, flags: &str) -> String {
    folder.succeed(format!("{INSPECT} -o page.html {flags}").trim_end());
    address(folder)
}

fn nodes(tokens: u32) -> &'static [Value] {
    let programs = PLACED["programs"].as_array().unwrap();
    programs.iter().find(|program| program["max_tokens"] == tokens).unwrap()["nodes"].as_array().unwrap()
}

fn arguments(tokens: u32) -> impl Iterator<Item = &'static Value> {
    nodes(tokens).iter().flat_map(|node| node["launch"]["arguments"].as_array().unwrap())
}

fn node_named(name: &str) -> &'static Value {
    nodes(1).iter().find(|node| node["name"] == name).unwrap()
}

fn type_query(browser: &mut Browser, query: &str) {
    browser.press("/");
    browser.type_text(query);
}

fn find(browser: &mut Browser, query: &str) {
    type_query(browser, query);
    browser.press("Enter");
}

fn choose(browser: &mut Browser, select: &str, value: impl ToString) {
    let change = format!("it.value = {}; it.dispatchEvent(new Event('change'))", json!(value.to_string()));
    browser.with(select, &change);
    browser.evaluate("new Promise((done) => setTimeout(done))");
}

/// The layer, the view, the batch size and the heading of the panel, as the page shows them.
fn shown(browser: &mut Browser) -> String {
    let [layer, tokens] = ["#layers", "#programs"].map(|select| browser.with(select, "it.value"));
    let view = browser.with("#views [aria-current=true]", "it.dataset.view");
    let [layer, view, tokens] = [&layer, &view, &tokens].map(|part| part.as_str().unwrap());
    format!("{layer} {view} {tokens} {}", browser.text("#details h2"))
}

#[test]
fn every_layer_stays_across_views_and_batch_sizes_with_its_own_addresses() {
    let folder = folder();
    let mut browser = Browser::open(&page(&folder, ""));
    // For each layer, a weight whose reader moves to the layer before in large steps, and one that stays.
    let walk = "(async () => {
        const [seen, $] = [[], (selector) => document.querySelector(selector)];
        const act = (action) => new Promise((done) => { addEventListener('hashchange', done, { once: true }); action() });
        const choose = (select, value) => act(() => { select.value = value; select.dispatchEvent(new Event('change')) });
        const steps = [...$('#programs').options].map(({ value }) => value).reverse();
        for (let layer = 0; layer < 12; layer++) {
            const weight = `blk.${layer}.${layer % 2 ? 'attn_norm' : 'attn_output'}.weight`;
            await act(() => (location.hash = `select=${weight}`));
            for (const tokens of steps) {
                await choose($('#programs'), tokens);
                for (const view of ['imported', 'memory', 'kernels', 'fused']) {
                    await act(() => $(`[data-view=${view}]`).click());
                    const node = $('#graph').hidden || $('.node[aria-selected=true]') !== null;
                    const shown = [$('#layers').value, $('#programs').value, $('#details h2').textContent, node];
                    seen.push({ layer, weight, tokens: Number(tokens), view, shown, details: $('#details').textContent });
                }
            }
        }
        return seen;
    })()";
    let seen = browser.evaluate(walk);
    let seen = seen.as_array().unwrap();
    assert_eq!(seen.len(), 12 * 4 * PLACED["programs"].as_array().unwrap().len());
    for each in seen {
        let Value::String(details) = &each["details"] else { panic!("{each}") };
        assert_eq!(
            each["shown"],
            json!([each["layer"].to_string(), each["tokens"].to_string(), each["weight"], true])
        );
        let mut arguments = arguments(each["tokens"].as_u64().unwrap() as u32);
        let offset = arguments.find(|argument| argument["value"] == each["weight"]).unwrap()["offset"]
            .as_u64()
            .unwrap();
        assert!(each["view"] == "imported" || details.contains(&format!("weights + {offset:#x}")), "{each}");
    }
    assert!(seen.iter().any(|each| each["details"].as_str().unwrap().contains("which runs with layer")));

    // The same holds for any node that is clicked, and for any value that is searched for.
    let lost = "data.graphs.flatMap((from) => data.layers.flatMap((layer) => from.nodesOf(layer).flatMap((node) => {
        const handle = handleOf(node, layer, from);
        const isLost = (to) => data.imported.holders.has(handle) && to.holders.has(handle) && !nodeFor(handle, layer, to);
        const misplaced = from.valuesOf(node).filter((value) => !from.find(value, homeOf(value, from)));
        return data.graphs.some(isLost) ? [handle] : misplaced;
    })))";
    assert_eq!(browser.evaluate(lost), json!([]));

    find(&mut browser, "blk.5.ffn_norm.to0");
    browser.click("[data-view=imported]");
    assert_eq!(shown(&mut browser), "5 imported 1 blk.5.ffn_norm");
    browser.click("[data-view=fused]");
    assert_eq!(shown(&mut browser), "5 fused 1 blk.5.ffn_norm.to0");
    choose(&mut browser, "#layers", 7);
    assert_eq!(shown(&mut browser), "7 fused 1 blk.7.ffn_norm.to0");
    browser.assert_quiet(&address(&folder));
}

#[test]
fn search_puts_the_exact_match_first_and_the_address_keeps_it() {
    let folder = folder();
    let mut browser = Browser::open(&page(&folder, ""));
    let first_on_second_gpu =
        nodes(1).iter().find(|node| node["device"] == 2 && !node["layer"].is_null()).unwrap();
    let gpu = first_on_second_gpu["launch"]["device"].as_str().unwrap();
    let on_gpu =
        format!("{} fused 1 {}", first_on_second_gpu["layer"], first_on_second_gpu["name"].as_str().unwrap());
    for (query, expected) in [
        ("blk.11", "11 fused 1 layer 11"),
        ("blk.1", "1 fused 1 layer 1"),
        (gpu, &on_gpu),
        ("output.weight", "output fused 1 output.weight"),
        (" BLK.10.attn_output ", "10 fused 1 blk.10.attn_output"),
        ("attn_q.weight", "10 fused 1 blk.10.attn_q.weight"),
    ] {
        find(&mut browser, query);
        assert_eq!(shown(&mut browser), expected);
    }
    find(&mut browser, "refused merges");
    assert!(browser.count("#details .miss") > 0 && browser.count(&format!("{SELECTED} circle")) == 1);
    type_query(&mut browser, "nothing like it");
    assert_eq!(browser.text("#matches"), "Nothing matches.");
    browser.click("[data-view=imported]");
    let kernel = node_named("blk.10.attn_output")["launch"]["kernel"].as_str().unwrap();
    find(&mut browser, kernel);
    assert!(shown(&mut browser).starts_with("10 fused 1 ") && browser.text("#details").contains(kernel));

    (0..3).for_each(|_| browser.click("#in"));
    choose(&mut browser, "#programs", LARGEST_STEP);
    find(&mut browser, "blk.9.ffn_down_exps");
    assert!(browser.is_in_view(SELECTED));
    let (kept, link) = (shown(&mut browser), browser.evaluate("location.href"));
    assert_eq!(kept, "9 fused 64 blk.9.ffn_down_exps");
    browser.click("[data-view=kernels]");
    browser.back();
    assert_eq!(shown(&mut browser), kept);
    browser.reload();
    assert_eq!(shown(&mut browser), kept);
    browser.visit(link.as_str().unwrap());
    assert_eq!((shown(&mut browser), browser.count(SELECTED)), (kept, 1));

    folder.succeed(&format!("{} -o page.html", INSPECT.replace("-ts 1,1", "-ts 1,0")));
    browser.visit(&address(&folder));
    find(&mut browser, gpu);
    assert!(shown(&mut browser).contains(" memory ") && browser.text("#sheetless").contains("no work"));

    // The link to another plan's page.
    browser.visit(&format!("{}#layer=99&view=constructor&tokens=x&select=%3Cb%3E", address(&folder)));
    assert!(
        shown(&mut browser).contains(" fused 1 layer ") && browser.text(".note").starts_with("<b> is not in")
    );
    browser.assert_quiet(&address(&folder));
}

#[test]
fn the_keyboard_reaches_results_nodes_buffers_and_kernels() {
    let folder = folder();
    let mut browser = Browser::open(&page(&folder, "--layer 4"));
    assert_eq!(shown(&mut browser), "4 fused 1 layer 4");
    type_query(&mut browser, "blk.4.ffn_");
    browser.press("ArrowDown");
    let second = browser.text("#match-1 code");
    browser.press("Enter");
    assert!(browser.text("#details h2") == second && browser.has_focus(SELECTED));
    browser.press("End");
    browser.press("Enter");
    assert!(browser.text("#details h2") == "blk.4.ffn_residual" && browser.has_focus(SELECTED));
    browser.reach("#details .item a", "Tab");
    browser.press("Enter");
    assert!(browser.text("#details h2") != "blk.4.ffn_residual" && !browser.has_focus("body"));
    browser.press("Escape");
    assert_eq!(shown(&mut browser), "4 fused 1 layer 4");

    browser.reach("[data-view=memory]", "Shift+Tab");
    browser.press("Enter");
    assert!(browser.has_focus("[data-view=memory][aria-current=true]"));
    browser.reach("[data-buffer]", "Tab");
    browser.press("ArrowDown");
    browser.press("Enter");
    let heading = browser.text("#details h2");
    assert!(browser.has_focus("[data-buffer='1'][aria-selected=true]"));
    assert!(browser.text("[data-buffer][aria-selected=true] title").starts_with(&heading));

    browser.reach("[data-view=kernels]", "Shift+Tab");
    browser.press("Enter");
    browser.reach("tbody tr:nth-child(4) a", "Tab");
    let kernel = browser.text("a:focus");
    browser.press("Enter");
    assert!(browser.has_focus(SELECTED) && browser.is_in_view(SELECTED));
    assert!(browser.text(&format!("{SELECTED} title")).contains(&format!("{kernel} on ")));
    browser.reach("#open-code", "Tab");
    browser.press("Enter");
    browser.wait_for("listing.open");
    assert!(browser.text("dialog pre").starts_with("kernel "));
    browser.press("Escape");
    assert!(browser.has_focus("#open-code") && browser.count(SELECTED) == 1);
    browser.assert_quiet(&address(&folder));
}

#[test]
fn each_view_reads_in_light_and_dark_and_at_400_pixels() {
    let folder = folder();
    let launch = &node_named("blk.4.attn_output")["launch"];
    let profile = |kernel: &Value| {
        let time = json!({ "device": launch["device"], "kernel": kernel, "mean_us": 12.5, "share": 0.25 });
        let phases = json!({ "decode": { "tokens": 8, "steps": 8, "kernels": [time] } });
        folder.write("profile.json", phases.to_string().as_bytes());
        "--profile profile.json --all-layers --stage imported"
    };
    folder.refuse(&format!("{INSPECT} -o page.html {}", profile(&json!("other"))), "another plan");
    let mut browser = Browser::open(&page(&folder, profile(&launch["kernel"])));
    assert_eq!(shown(&mut browser), "0 imported 1 layer 0");
    assert!(
        browser.text(".entry-point").starts_with("logits(ids: u32[tokens, 1]) -> logits: f32[outputs, 128]")
    );
    assert_eq!(browser.count("#sets a"), 12 + 2);
    browser.click("#sets [title='layer 4']");
    browser.click(".node[aria-label='blk.4.attn_output']");
    browser.click("#details [data-key='fused into']");
    assert_eq!(shown(&mut browser), "4 fused 1 blk.4.attn_output");
    for part in ["Q8_0[64, 128]", "epilogue", "25% of the step", launch["kernel"].as_str().unwrap()] {
        assert!(browser.text("#details").contains(part), "{part}");
    }

    for (size, width) in [(WIDE, "wide"), (NARROW, "narrow")] {
        browser.resize(size);
        for view in ["imported", "memory", "kernels", "fused"] {
            browser.click(&format!("[data-view={view}]"));
            browser.look(SCREENSHOTS, &format!("explorer-{view}-{width}"));
            assert_eq!(browser.with("#sheetless", "it.scrollWidth - it.clientWidth"), 0, "{view}");
            if view == "kernels" {
                let time = "tbody td[data-title='time of one']";
                assert!(browser.text(time) == "12.5 µs" && browser.is_in_view(time));
            }
        }
        assert_eq!(browser.text(&format!("{SELECTED} text.heat")), "12.5 µs");
        let letters = browser.with(&format!("{SELECTED} text"), "it.getBoundingClientRect().height");
        assert!(letters.as_f64() >= Some(11.0) && browser.is_in_view(SELECTED), "{letters}");
        type_query(&mut browser, "refused");
        browser.look(SCREENSHOTS, &format!("explorer-search-{width}"));
        assert!(
            browser.is_in_view("#match-0")
                && browser.with("#matches", "it.scrollWidth - it.clientWidth") == 0
        );
        browser.press("Escape");
    }

    let left =
        |browser: &mut Browser| browser.with(SELECTED, "it.getBoundingClientRect().left").as_f64().unwrap();
    (0..3).for_each(|_| browser.click("#in"));
    let before = left(&mut browser);
    browser.drag("#canvas", -30.0);
    assert!((before - left(&mut browser) - 30.0).abs() <= 1.0);
    let ground = browser.with("body", "getComputedStyle(it).backgroundColor");
    browser.click("#theme");
    assert_ne!(browser.with("body", "getComputedStyle(it).backgroundColor"), ground);

    // The bars and the list of buffers are of one step.
    browser.click("[data-view=memory]");
    let scratch_of_one_token = browser.text(".budget .keys");
    browser.click(".note a");
    assert_eq!(browser.text("#sheetless h2"), "Memory in a step of up to 64 tokens");
    assert_ne!(browser.text(".budget .keys"), scratch_of_one_token);
    let on_host = arguments(LARGEST_STEP).filter(|each| each["region"] == "scratch" && each["device"] == 0);
    let most_bytes = on_host.map(|each| each["bytes"].as_u64().unwrap()).max().unwrap();
    let size = browser.text("td[data-title=size]");
    assert_eq!(size.strip_suffix(" KiB").unwrap().parse::<f64>().unwrap(), most_bytes as f64 / 1024.0);
    browser.assert_quiet(&address(&folder));
}

#[test]
fn hostile_names_stay_text_and_long_listings_are_shortened() {
    let (folder, inspection) = (Folder::new(), hostile_inspection());
    let html = inspection.html(FOLDED, &sinter_compiler::all_kernel_code(&inspection), None).unwrap();
    assert!(!html.contains("<img"));
    folder.write("page.html", html.as_bytes());
    let mut browser = Browser::open(&address(&folder));
    assert!(browser.text("#model").starts_with("</script><img"));
    for view in ["imported", "fused", "memory", "kernels"] {
        browser.click(&format!("[data-view={view}]"));
        assert_eq!(browser.count("img"), 0);
        type_query(&mut browser, "onerror");
        browser.click("#match-0");
        assert!(browser.text("#details h2").contains("<img src=x"));
        assert_eq!(browser.count("img"), 0);
    }
    browser.reload();
    assert_eq!(browser.count(SELECTED), 1);

    let inspection = small_inspection();
    let mut code = sinter_compiler::all_kernel_code(&inspection);
    let (mut random, lines) = (StdRng::seed_from_u64(1), 3000);
    let long: String = (0..lines)
        .map(|line| format!("{line} {}\n", Alphanumeric.sample_string(&mut random, 1000)))
        .collect();
    code.insert(inspection.programs[0].decisions.last().unwrap().launch.fingerprint.clone(), long);
    let html = inspection.html(FOLDED, &code, None).unwrap();
    assert!(html.len() < 2_200_000);
    folder.write("page.html", html.as_bytes());
    browser.visit(&address(&folder));
    let mut listings = ["logits", "blk.0.attn_output"].into_iter().map(|value| {
        find(&mut browser, value);
        browser.click("#open-code");
        browser.wait_for("listing.open");
        assert_eq!(browser.with("dialog pre", "[it.scrollLeft, it.scrollTop]"), json!([0, 0]));
        assert!(browser.with("dialog pre", "it.scrollTo(300, 300); it.scrollTop").as_f64() > Some(0.0));
        let text = browser.with("dialog pre", "it.textContent");
        browser.click("dialog button");
        text.as_str().unwrap().to_owned()
    });
    let (shortened, whole) = (listings.next().unwrap(), listings.next().unwrap());
    let kept = shortened.lines().count() - 1;
    assert!(
        shortened.starts_with("0 ") && shortened.ends_with(&format!("... and {} more lines\n", lines - kept))
    );
    assert!(code.values().any(|listing| *listing == whole));
    browser.assert_quiet(&address(&folder));
}
