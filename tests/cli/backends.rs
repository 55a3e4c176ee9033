//! `--backend cuda` and `--backend rocm`, where they cannot run.

use crate::support::{Ran, Studio};

/// Hides the cards from a build that has the features, so that the tests hold on every machine.
fn without_cards(studio: &Studio, line: &str) -> Ran {
    Ran::of(studio.command(line).env("CUDA_VISIBLE_DEVICES", "-1").env("HIP_VISIBLE_DEVICES", "-1"))
}

#[test]
fn a_backend_that_cannot_run_names_the_fix_and_the_alternative() {
    let studio = Studio::new();
    for (backend, is_built, vendor) in
        [("cuda", cfg!(feature = "cuda"), "CUDA"), ("rocm", cfg!(feature = "rocm"), "ROCm")]
    {
        let mut parts = vec![format!("--backend wgpu, which needs no {vendor}")];
        if !is_built {
            parts.push(format!("--features {backend}"));
        }
        let parts: Vec<_> = parts.iter().map(String::as_str).collect();
        for command in ["train run.toml", "train run.toml --device 7", "doctor"] {
            without_cards(&studio, &format!("{command} --backend {backend}")).refuses(&parts);
        }
    }
}

#[test]
fn devices_explains_only_the_backends_of_this_build() {
    let ran = without_cards(&Studio::new(), "devices --json");
    assert_eq!(ran.stderr.contains("needs no CUDA"), cfg!(feature = "cuda"), "{}", ran.stderr);
    assert_eq!(ran.stderr.contains("needs no ROCm"), cfg!(feature = "rocm"), "{}", ran.stderr);
    let listing = ran.json();
    let backends: Vec<_> = listing["devices"].as_array().unwrap().iter().map(|row| &row["backend"]).collect();
    let (last, gpus) = backends.split_last().unwrap();
    assert!(*last == "cpu" && gpus.iter().all(|backend| *backend == "wgpu"), "{listing}");
}
