//! Sets Cranelift up for a processor, and takes functions through it.

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{Function, InstBuilder, Opcode};
use cranelift_codegen::isa::{OwnedTargetIsa, TargetFrontendConfig, lookup_by_name};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CodegenResult, CompiledCode, Context};
use sinter_plan::HostCode;

use super::link::Object;
use crate::{Error, Result};

/// Each feature's name in a plan, and its Cranelift flag.
const X86_FLAGS: &[(&str, &str)] = &[
    ("sse3", "has_sse3"),
    ("ssse3", "has_ssse3"),
    ("sse4.1", "has_sse41"),
    ("sse4.2", "has_sse42"),
    ("popcnt", "has_popcnt"),
    ("avx", "has_avx"),
    ("avx2", "has_avx2"),
    ("fma", "has_fma"),
    ("bmi1", "has_bmi1"),
    ("bmi2", "has_bmi2"),
    ("lzcnt", "has_lzcnt"),
    ("avxvnni", "has_avx_vnni"),
    ("avx512f", "has_avx512f"),
    ("avx512dq", "has_avx512dq"),
    ("avx512vl", "has_avx512vl"),
    ("avx512vnni", "has_avx512vnni"),
];
const ARM_FLAGS: &[(&str, &str)] = &[("lse", "has_lse"), ("dotprod", "has_dotprod"), ("i8mm", "has_i8mm")];

pub(super) struct Isa {
    pub abilities: Abilities,
    /// Whether objects also get their code as text.
    pub keeps_listings: bool,
    target: OwnedTargetIsa,
}

/// What chooses between ways to lower an operation.
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    pub x86: bool,
    pub fma: bool,
    pub vnni: bool,
}

impl Isa {
    pub fn new(host: &HostCode) -> Result<Self> {
        let refuse =
            |reason: &str| Error::Target { target: host.architecture.clone(), reason: reason.into() };
        let has = |name: &str| host.has(name);
        let (flags, abilities) = match host.architecture.as_str() {
            "x86_64" if has("ssse3") && has("sse4.1") => {
                let vnni = has("avxvnni") || has("avx512vnni");
                (X86_FLAGS, Abilities { x86: true, fma: has("avx") && has("fma"), vnni })
            }
            "aarch64" => (ARM_FLAGS, Abilities { x86: false, fma: true, vnni: false }),
            _ => return Err(refuse("Cranelift code needs x86-64-v2 or AArch64")),
        };
        let mut target = lookup_by_name(&format!("{}-unknown-linux-gnu", host.architecture))
            .map_err(|error| refuse(&error.to_string()))?;
        for (_, flag) in flags.iter().filter(|(feature, _)| has(feature)) {
            target.enable(flag).expect("Cranelift has this flag");
        }
        let mut shared = settings::builder();
        for (name, value) in [
            ("opt_level", "none"),
            ("enable_verifier", if cfg!(test) { "true" } else { "false" }),
            ("unwind_info", "false"),
            ("enable_probestack", "true"),
            ("probestack_strategy", "inline"),
        ] {
            shared.set(name, value).expect("Cranelift has this setting");
        }
        let target =
            target.finish(settings::Flags::new(shared)).map_err(|error| refuse(&error.to_string()))?;
        Ok(Self { abilities, keeps_listings: cfg!(test), target })
    }

    pub fn frontend_config(&self) -> TargetFrontendConfig {
        self.target.frontend_config()
    }

    /// `name` is for errors, and `tables` are those that the function refers to.
    pub fn compile(&self, name: &str, function: Function, tables: &[Vec<u32>]) -> Result<Object> {
        let mut context = Context::for_function(function);
        let code = self
            .run_passes(&mut context)
            .map_err(|error| Error::Internal(format!("Cranelift failed on `{name}`: {error:?}")))?;
        Object::new(&code, &context.func, tables)
    }

    fn run_passes(&self, context: &mut Context) -> CodegenResult<CompiledCode> {
        context.optimize(&*self.target, &mut Default::default())?;
        isolate_broadcast_loads(&mut context.func);
        context.flowgraph();
        context.verify_if(&*self.target)?;
        let Context { func, domtree, .. } = context;
        let code = self.target.compile_function(
            func,
            domtree,
            &mut Default::default(),
            self.keeps_listings,
            &mut Default::default(),
        )?;
        Ok(code.apply_params(&func.params))
    }
}

/// Cranelift folds a load into a splat only if nothing computed from it is ever used twice, which
/// rules out every useful broadcast. That search stops at a block parameter, so this passes each
/// such splat through one. The jump costs no instruction.
fn isolate_broadcast_loads(function: &mut Function) {
    let mut cursor = FuncCursor::new(function);
    while cursor.next_block().is_some() {
        while let Some(splat) = cursor.next_inst() {
            let Function { stencil, .. } = &mut *cursor.func;
            let (dfg, layout) = (&mut stencil.dfg, &mut stencil.layout);
            let follows_its_load = dfg.insts[splat].opcode() == Opcode::Splat
                && layout.prev_inst(splat).is_some_and(|load| {
                    dfg.insts[load].opcode() == Opcode::Load && dfg.inst_results(load) == dfg.inst_args(splat)
                });
            if !follows_its_load {
                continue;
            }
            let (block, rest) = (layout.inst_block(splat).expect("it is in the layout"), dfg.make_block());
            layout.split_block(rest, layout.next_inst(splat).expect("a block ends with a branch"));
            let parameter = dfg.first_result(splat);
            let result = dfg.replace_result(parameter, dfg.value_type(parameter));
            dfg.attach_block_param(rest, parameter);
            cursor.goto_bottom(block);
            cursor.ins().jump(rest, &[result.into()]);
        }
    }
}
