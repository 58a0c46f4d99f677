//! Accepts long options with one dash, such as `-var`, which is how Nomad's users type them.

use std::ffi::OsString;

use clap::{Arg, Command};

/// `nomad alloc logs -tail` takes no number, and shows this many lines.
const NOMADS_TAIL: &str = "--tail=10";

/// Adds the second dash. The values of options, and a command that is passed on, stay as they are.
pub fn complete(mut root: Command, mut arguments: Vec<OsString>) -> Vec<OsString> {
    root.build();
    let (mut command, mut at) = (&root, 1);
    while let Some(word) =
        arguments.get(at).map(|word| word.to_string_lossy().into_owned()).filter(|word| word != "--")
    {
        let name = word.trim_start_matches('-').split('=').next().unwrap_or_default();
        let is_named = |option: &&Arg| {
            option.get_long() == Some(name)
                || option.get_short().is_some_and(|short| name.chars().eq([short]))
        };
        if !word.starts_with('-') {
            match command.find_subcommand(&word) {
                Some(inner) => command = inner,
                None if command.get_positionals().any(Arg::is_trailing_var_arg_set) => break,
                None => {}
            }
        } else if word == "-tail"
            && arguments.get(at + 1).is_none_or(|next| next.to_string_lossy().parse::<u64>().is_err())
        {
            arguments[at] = NOMADS_TAIL.into();
        } else if let Some(option) = command.get_arguments().find(is_named) {
            if name.len() > 1 && !word.starts_with("--") {
                arguments[at] =
                    [OsString::from("-"), std::mem::take(&mut arguments[at])].into_iter().collect();
            }
            at += usize::from(option.get_action().takes_values() && !word.contains('='));
        } else if name.len() > 1 && !word.starts_with("--") && !are_short_options(command, name) {
            // The error then names the whole word, and not its first letter.
            arguments[at] = format!("-{word}").into();
        }
        at += 1;
    }
    arguments
}

fn are_short_options(command: &Command, letters: &str) -> bool {
    let mut options = letters
        .chars()
        .map(|letter| command.get_arguments().find(|option| option.get_short() == Some(letter)));
    // The rest of the word is the value of the first option that takes one.
    options
        .find(|option| option.is_none_or(|it| it.get_action().takes_values()))
        .is_none_or(|option| option.is_some())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use crate::cli::{Cli, Command};

    #[test]
    fn only_our_own_options_get_a_second_dash() {
        for (typed, expected) in [
            ("run -var a=1 -var-file=f -detach job.hcl", "run --var a=1 --var-file=f --detach job.hcl"),
            ("-data-dir stop stop -purge web", "--data-dir stop stop --purge web"),
            ("logs -f -stderr -tail web", "logs -f --stderr --tail=10 web"),
            ("logs -tail 3 -fa -n5 web -verbose", "logs --tail 3 -fa -n5 web --verbose"),
            ("exec -task a -T web java -task -tail", "exec --task a -T web java -task -tail"),
            ("run -- -detach", "run -- -detach"),
        ] {
            let words =
                |line: &str| format!("taskward {line}").split(' ').map(Into::into).collect::<Vec<_>>();
            assert_eq!(super::complete(Cli::<Command>::command(), words(typed)), words(expected));
        }
    }
}
