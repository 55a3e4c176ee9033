//! Completions and man pages.

use std::fs;

use crate::support::*;

#[test]
fn each_shell_gets_the_options() {
    let studio = Studio::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = studio.run(&format!("completions {shell}")).ok().stdout;
        assert!(script.contains("min_snr_gamma") && script.contains("extract"), "{shell}");
    }
    studio.run("completions cmd").refuses(&["powershell"]);
}

#[cfg(target_os = "linux")]
#[test]
fn bash_completes_commands_options_and_their_choices() {
    let studio = Studio::new();
    studio.write("script", studio.run("completions bash").ok().stdout);
    let complete = |line: &str| {
        let ask = format!(
            r#"source ./script; COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _lorakiln lorakiln "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo -n "${{COMPREPLY[*]}}""#
        );
        Ran::of(std::process::Command::new("bash").args(["-c", &ask]).current_dir(studio.path(""))).ok().stdout
    };
    assert_eq!(complete("lorakiln tr"), "train");
    assert_eq!(complete("lorakiln train --min_snr"), "--min_snr_gamma");
    assert_eq!(complete("lorakiln train --quantize n"), "none nf4");
}

#[test]
fn each_command_has_a_man_page() {
    let studio = Studio::new();
    studio.run("man --out man1").ok();
    assert!(["lorakiln.1", "lorakiln-init.1"].iter().all(|page| studio.path("man1").join(page).is_file()));
    let page = fs::read_to_string(studio.path("man1/lorakiln-train.1")).unwrap();
    assert!(page.contains("min_snr_gamma") && page.contains("Weigh noisy timesteps more"));
    studio.run("man --out run.toml").refuses(&["run.toml", "--out"]);
}
