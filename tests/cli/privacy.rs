//! What people share holds nothing private.

use std::fs;

use crate::support::*;

const MARKER: &str = "zqmarker";

fn holds_marker(studio: &Studio, file: &str) -> bool {
    String::from_utf8_lossy(&fs::read(studio.path(file)).unwrap()).contains(MARKER)
}

#[test]
fn an_adapter_holds_the_trigger_word_and_no_sentence_or_folder() {
    let studio = Studio::new();
    for index in 0..3 {
        studio.image(&format!("people/2_{MARKER}/{index}.png"), 40 + index, 40);
        studio.write(
            &format!("people/2_{MARKER}/{index}.txt"),
            format!("sks, a child in {MARKER} street, {MARKER}{index}"),
        );
    }
    let metadata = studio.train("--train_data_dir people").metadata;
    assert_eq!(metadata["ss_tag_frequency"], r#"{"2_subset1":{"sks":3}}"#);
    assert!(!holds_marker(&studio, "out/last.safetensors"));

    studio.train("--train_data_dir people --full_metadata");
    assert!(holds_marker(&studio, "out/last.safetensors"));
    studio.run("train run.toml --full_metadata --no_metadata").refuses(&["full_metadata", "no_metadata"]);
}

#[test]
fn a_token_in_a_dataset_config_is_written_nowhere() {
    let studio = Studio::new();
    let keys = format!("huggingface_token = '{MARKER}'\nmy_password = '{MARKER}'");
    studio.write(
        "data.toml",
        format!("{keys}\n[general]\n{keys}\n[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'img/2_cat'\n{keys}"),
    );
    let first = studio.train("--dataset_config data.toml");
    assert!(!["toml", "html", "safetensors"].iter().any(|ending| holds_marker(&studio, &format!("out/last.{ending}"))));
    studio.run("train out/last.toml --output_name again").ok();
    assert!(Tensors::read(&studio.path("out/again.safetensors")).tensors == first.tensors);
}

#[cfg(unix)]
#[test]
fn only_its_owner_reads_the_cache() {
    use std::os::unix::fs::PermissionsExt;

    let studio = Studio::new();
    studio.train("--network_train_unet_only");
    for folder in ["cache/latents", "cache/text"] {
        assert_eq!(studio.path(folder).metadata().unwrap().permissions().mode() & 0o077, 0, "{folder}");
    }
}
