//! Plans as things to ship: the same bytes anywhere, whole or absent, and signed.

use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use sinter_runtime::{Engine, Options, PlanFile, PublicKey};
use sinter_tests::cases::LLAMA;
use sinter_tests::{File, Shape, talking};

use crate::folder::Folder;
use crate::plan::run;

const QUICKLY: &str = "--cpu-codegen cranelift -c 64 -ub 1";

fn model() -> File {
    talking(Shape { layers: 1, hidden: 256, ..LLAMA })
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_plan_depends_on_no_thread_count_folder_file_name_or_host() {
    let mut model = model();
    model.metadata.remove("general.name");
    let [here, there] = [(); 2].map(|()| Folder::with(&model));
    fs::rename(there.path("model.gguf"), there.path("renamed.gguf")).unwrap();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    let one_processor = format!("taskset -c {}", allowed.split(['-', ',', '\n']).next().unwrap());
    let elsewhere = "qemu-x86_64 -cpu Nehalem";

    // Each device has some weights, and this machine repacks all of them.
    let gpu = if cfg!(feature = "llvm") { "cuda:sm_90" } else { "sim:sm_80" };
    let choices = format!(
        "--target cpu:x86-64-v4 --target {gpu} --target sim:gfx906 -ts 1,1 -ot ffn_up=CPU -c 64 -ub 1"
    );
    here.succeeds(&format!("sinter compile model.gguf -o model.plan {choices}"));
    let renamed = there.path("renamed.gguf").display().to_string();
    there.succeeds(&format!("{one_processor} {elsewhere} sinter compile {renamed} -o other {choices}"));
    assert!(here.read("model.plan") == there.read("other"));
}

#[test]
fn no_memory_is_ever_writable_and_executable() {
    let folder = Folder::with(&model());
    let targets = "--target cpu --target sim:sm_80 -ngl 1";
    let compile = format!("sinter compile model.gguf -o model.plan {targets} {QUICKLY}");
    for line in [&compile, "sinter-run generate model.plan -p a -n 1"] {
        folder.succeeds(&format!("strace -f -o calls -e trace=mmap,mprotect,pkey_mprotect {line}"));
        let calls = String::from_utf8(folder.read("calls")).unwrap();
        let executable: Vec<&str> = calls.lines().filter(|call| call.contains("PROT_EXEC")).collect();
        let of_plans = executable.iter().filter(|call| call.contains("mprotect(")).count();
        assert!(
            of_plans >= 2 && !executable.iter().any(|call| call.contains("PROT_WRITE")),
            "{executable:#?}"
        );
    }
}

#[test]
fn a_compile_that_is_killed_or_fills_the_disk_leaves_the_earlier_plan_and_no_litter() {
    let folder = Folder::with(&model());
    folder.succeeds(&format!("sinter compile model.gguf -o model.plan {QUICKLY}"));
    let earlier = (folder.read("model.plan"), folder.names());
    let compile = "sinter compile model.gguf -o model.plan -np 4";

    for signal in [9, 2, 15] {
        // A shell's background jobs inherit a deaf ear for Ctrl-C.
        let mut command = folder.command(&format!("env --default-signal {compile}"));
        let mut process = command.stderr(Stdio::null()).spawn().unwrap();
        while !has_begun_to_write(process.id(), &folder) {
            assert!(process.try_wait().unwrap().is_none(), "the compile ended before it was seen to write");
            thread::sleep(Duration::from_millis(1));
        }
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", process.id())]).status().unwrap();
        assert_eq!(process.wait().unwrap().signal(), Some(signal));
        // Where files need names, a helper removes the partial plan just afterwards.
        (0..500)
            .take_while(|_| folder.names() != earlier.1)
            .for_each(|_| thread::sleep(Duration::from_millis(10)));
        assert!((folder.read("model.plan"), folder.names()) == earlier, "signal {signal}");
    }
    for bytes in [4097, earlier.0.len() - 100] {
        let full = format!("prlimit --fsize={bytes} sinter compile model.gguf -o model.plan {QUICKLY}");
        folder.refuses(&full, &["cannot write model.plan", "too large"]);
        assert!((folder.read("model.plan"), folder.names()) == earlier, "{bytes} bytes");
    }
}

fn has_begun_to_write(process: u32, folder: &Folder) -> bool {
    let folder = folder.path("").canonicalize().unwrap();
    fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten().any(|open| {
        let is_new = |path: &std::path::Path| path.starts_with(&folder) && path.extension().is_none();
        fs::read_link(open.path()).is_ok_and(|path| is_new(&path))
            && fs::metadata(open.path()).is_ok_and(|file| file.len() > 0)
    })
}

#[test]
fn keys_and_signatures_are_openssls_and_trust_is_checked_by_every_command() {
    let folder = Folder::with(&model());
    folder.make_key("ours");
    folder.make_key("theirs");
    folder.succeeds(&format!("sinter compile model.gguf -o model.plan {QUICKLY}"));
    folder.succeeds("sinter-run check model.plan");
    folder.refuses("sinter-run check model.plan --trust ours.pub", &["not trusted", "no signature"]);
    folder.refuses("sinter sign model.plan --key ours.pub", &["ours.pub", "public key"]);
    folder.succeeds("sinter sign model.plan --key ours.key");

    let mut plan = folder.read("model.plan");
    folder.write("header", &plan[..96]);
    folder.write("signature", &plan[132..196]);
    folder.succeeds("openssl pkeyutl -verify -pubin -inkey ours.pub -rawin -in header -sigfile signature");

    folder.write("ids", "1");
    for command in ["check", "generate -p a", "chat", "serve --port 0", "bench", "logits --ids ids -o out"] {
        folder.refuses(&format!("sinter-run {command} model.plan --trust theirs.pub"), &["not trusted"]);
    }
    folder.refuses("sinter verify model.plan model.gguf --trust theirs.pub", &["not trusted"]);
    let generate = "sinter-run generate model.plan -p a -n 1 --trust theirs.pub --trust ours.pub";
    folder.succeeds(generate);
    plan[weights_offset(&folder, 0) as usize] ^= 1;
    folder.write("model.plan", plan);
    for line in [generate, "sinter-run check model.plan", "sinter sign model.plan --key theirs.key"] {
        folder.refuses(line, &["damaged", "the weights for CPU"]);
    }
}

#[test]
fn a_trusted_plan_runs_what_was_signed_whenever_its_file_changes() {
    let folder = Folder::with(&model());
    folder.make_key("ours");
    let targets = "--target cpu --target sim:sm_80 -ngl 1";
    folder.succeeds(&format!("sinter compile model.gguf -o model.plan {targets} {QUICKLY}"));
    let options = Options { trust: PublicKey::read(folder.path("ours.pub")).unwrap(), ..Options::default() };
    let open = || PlanFile::open(folder.path("model.plan")).unwrap();
    let refusal = |plan: &PlanFile| Engine::load(plan, &options).map(drop).unwrap_err().to_string();
    assert!(refusal(&open()).contains("no signature"));
    folder.succeeds("sinter sign model.plan --key ours.key");

    let (plan, signed) = (open(), folder.read("model.plan"));
    let file = fs::File::options().write(true).open(folder.path("model.plan")).unwrap();
    for (index, device) in plan.manifest().devices.iter().enumerate() {
        file.write_all_at(b"changed", weights_offset(&folder, index)).unwrap();
        assert!(refusal(&plan).contains(&format!("the weights for {}", device.name)));
        file.write_all_at(&signed, 0).unwrap();
    }
    let mut engine = Engine::load(&plan, &options).unwrap();
    let logits = run(&mut engine, &[5, 6, 7], 0, 1);
    file.write_all_at(&vec![0xff; signed.len()], 0).unwrap();
    assert_eq!(run(&mut engine, &[5, 6, 7], 0, 1), logits);
}

#[test]
fn both_commands_write_their_completions_and_manuals() {
    let folder = Folder::empty();
    for (program, command, flag) in [("sinter", "compile", "target"), ("sinter-run", "check", "trust")] {
        for shell in ["bash", "zsh", "fish"] {
            let [script, _] = folder.succeeds(&format!("{program} completions {shell}"));
            assert!(script.contains(flag), "{program} for {shell}");
        }
        folder.succeeds(&format!("{program} manual man1"));
        assert!(
            String::from_utf8(folder.read(&format!("man1/{program}-{command}.1"))).unwrap().contains(flag)
        );
    }
}

#[test]
fn the_manuals_of_both_commands_fit_in_one_folder() {
    let [compiler, runner] = ["sinter", "sinter-run"].map(|program| {
        let folder = Folder::empty();
        folder.succeeds(&format!("{program} manual ."));
        folder
    });
    let shared: Vec<String> =
        compiler.names().into_iter().filter(|name| runner.path(name).exists()).collect();
    assert!(shared.is_empty(), "{shared:?}");
    let page = |name| String::from_utf8(compiler.read(name)).unwrap();
    assert!(page("sinter.1").contains("sinter_run(1)") && page("sinter_run.1").contains("Answer a prompt"));
}

fn weights_offset(folder: &Folder, device: usize) -> u64 {
    let plan = PlanFile::open(folder.path("model.plan")).unwrap();
    plan.manifest().devices[device].weights.as_ref().unwrap().offset
}
