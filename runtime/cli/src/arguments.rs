//! Accepts llama.cpp's spellings of flags, which clap cannot express.

use std::ffi::OsString;

use clap::CommandFactory;

/// Flags of several letters after one dash, and their long forms.
const SHORT_WORDS: [(&str, &str); 13] = [
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-fa", "--flash-attn"),
    ("-ngl", "--n-gpu-layers"),
    ("-nkvo", "--no-kv-offload"),
    ("-ot", "--override-tensor"),
    ("-ts", "--tensor-split"),
    ("-ub", "--ubatch-size"),
    ("-dev", "--device"),
    ("-np", "--parallel"),
    ("-no-cnv", "--no-conversation"),
    ("-sys", "--system-prompt"),
    ("-cnv", "--chat"),
];

/// Rewrites `-np` as `--parallel` and `--min_p` as `--min-p`. Values of flags are left as typed.
pub fn respell<Arguments: CommandFactory>(words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words = words.into_iter();
    let mut respelled: Vec<_> = words.by_ref().take(2).collect();
    let mut root = Arguments::command();
    root.build();
    let command = respelled.get(1).and_then(|name| root.find_subcommand(name)).unwrap_or(&root);
    while let Some(word) = words.next() {
        match word.to_str() {
            Some("--") => respelled.extend([word].into_iter().chain(words.by_ref())),
            Some(flag) if flag.starts_with('-') => {
                let flag = respell_flag(flag);
                let value = takes_value(command, &flag).then(|| words.next()).flatten();
                respelled.extend([flag.into()].into_iter().chain(value));
            }
            _ => respelled.push(word),
        }
    }
    respelled
}

fn respell_flag(flag: &str) -> String {
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    match SHORT_WORDS.iter().find(|(short, _)| *short == name) {
        Some((_, long)) => format!("{long}{value}"),
        None if name.starts_with("--") => name.replace('_', "-") + value,
        None => flag.into(),
    }
}

fn takes_value(command: &clap::Command, flag: &str) -> bool {
    command.get_arguments().filter(|argument| argument.get_action().takes_values()).any(|argument| {
        let mut long = argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
        long.any(|long| flag.strip_prefix("--") == Some(long))
            || argument.get_short().is_some_and(|short| flag == format!("-{short}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respelled(line: &str) -> String {
        let words = respell::<crate::Arguments>(line.split(' ').map(OsString::from));
        words.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn flags_are_respelled_and_values_are_not() {
        assert_eq!(
            respelled("run bench a_b -np 2 --ctx_size=4_0"),
            "run bench a_b --parallel 2 --ctx-size=4_0"
        );
        assert_eq!(
            respelled("run bench --json -np=2 -p -np --gguf --a_b"),
            "run bench --json --parallel=2 -p -np --gguf --a_b"
        );
        assert_eq!(respelled("run bench -- -np"), "run bench -- -np");
    }
}
