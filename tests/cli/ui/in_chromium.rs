//! Each screen's main path, as a user takes it.

use std::fs;

use serde_json::json;

use super::server::*;
use crate::browser::{Browser, ENTER, ESCAPE, RIGHT, TAB};
use crate::hub::serve;
use crate::support::*;

const BUTTON: &str = "button, a.button";
const IN_DIALOG: &str = "dialog button";

fn open(address: &str, server: &Server, page: &str) -> Browser {
    let browser = Browser::start();
    browser.emulate(1280, "light");
    browser.visit(&format!("{address}/?token={}#/{page}", server.token));
    browser
}

/// The demo's model is in the workspace, and its images in `smileys`.
fn with_demo() -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&repository("examples/demo/pictures"), "smileys");
    fs::copy(repository("examples/demo/base.safetensors"), studio.place("work/models/demo.safetensors")).unwrap();
    studio
}

fn demo_config(studio: &Studio, lines: &str) -> String {
    let demo =
        "pretrained_model_name_or_path = 'work/models/demo.safetensors'\ntrain_data_dir = 'smileys'\nresolution = 64";
    config(studio, &format!("{demo}\n{lines}"))
}

fn wait_for_images(browser: &Browser, selector: &str, count: usize) {
    let is_loaded = "image => (image.scrollIntoView({block: 'nearest'}), image.naturalWidth)";
    browser.wait(&format!("all({selector:?}).filter({is_loaded}).length >= {count}"));
}

/// The page fits a phone, has a name for each control, and has run no user's text. Nothing was refused or thrown.
#[track_caller]
fn assert_is_sound(browser: &Browser) {
    let mut backgrounds = Vec::new();
    for (width, scheme) in [(340, "dark"), (1280, "light")] {
        browser.emulate(width, scheme);
        assert_eq!(browser.value("document.documentElement.scrollWidth - document.documentElement.clientWidth"), 0);
        backgrounds.push(browser.value("getComputedStyle(document.body).backgroundColor"));
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    let has_name =
        "own => own.labels?.length || own.ariaLabel || own.textContent.trim() || own.querySelector('img')?.alt";
    let unnamed = format!("all('a, button, input:not([hidden]), select, textarea').filter(own => !({has_name})(own))");
    assert_eq!(browser.value(&format!("{unnamed}.map(own => own.outerHTML)")), json!([]));
    assert_eq!(browser.value("[all('img[src=x]').length, document.title == 'ran']"), json!([0, false]));
    let foreign =
        "performance.getEntriesByType('resource').filter(own => !own.name.startsWith(location.origin)).length";
    assert_eq!(browser.value(foreign), 0);
    // The browser also logs each answer that refuses an input.
    let logged = browser.console();
    assert!(logged.as_array().unwrap().iter().all(|entry| entry["source"] == "network"), "{logged}");
}

#[test]
#[ignore = "needs Chromium"]
fn the_demo_is_one_click_and_ends_with_its_best_checkpoint_in_comfyui() {
    let studio = Studio::new();
    fs::create_dir_all(studio.path("ComfyUI/models/loras")).unwrap();
    let server = Server::start(&studio);
    let browser = open(&server.proxy(), &server, "");
    browser.wait_for(".welcome", "Add your images");
    assert_eq!(browser.value("[location.pathname, location.search]"), json!(["/behind/", ""]));
    assert_is_sound(&browser);

    browser.click_on(BUTTON, "Run the demo");
    browser.wait_for("#charts", "Validation loss");
    browser.wait_for("#state", "finished");
    wait_for_images(&browser, "#samples img", 20);
    assert_eq!(server.get("runs/1")["warnings"], json!([]));

    // The driver scrolls a button only as far as under the top bar.
    browser.value("scrollTo(0, 0)");
    browser.click_on(BUTTON, "Extend");
    browser.fill("dialog input", &format!("100000{ENTER}"));
    browser.wait_for(".figures", "Time left");
    browser.click_on(BUTTON, "Sample now");
    browser.click_on(BUTTON, "Save now");
    browser.wait("all('#checkpoints li').length == 3");
    wait_for_images(&browser, "#samples img", 24);
    browser.value("scrollTo(0, 0)");
    browser.click_on(BUTTON, "Stop");
    browser.wait_for("#notices", "goes on after step");
    browser.click_on(BUTTON, "Resume");
    browser.wait_for(".figures", "Time left");
    browser.click_on(BUTTON, "Stop");
    browser.wait_for("#state", "stopped");
    browser.wait_for("#best", "Best checkpoint: smiley-best.safetensors");
    browser.click("#samples .picture");
    browser.press(RIGHT);
    browser.wait_for("dialog figcaption", "smiley, step ");
    browser.press(ESCAPE);
    assert_is_sound(&browser);

    browser.click_on("#best button", "Copy to ComfyUI");
    browser.wait_for("dialog .folders", "Up");
    browser.fill("dialog input", &format!("{}{ENTER}", studio.path("ComfyUI").display()));
    browser.wait_for("#toasts", "Copied to");
    assert_eq!(studio.files("ComfyUI/models/loras"), ["smiley-best.safetensors"]);
    let link = browser.value("all('#best a[download]')[0].getAttribute('href')");
    let downloaded = server.fetch(link.as_str().unwrap().strip_prefix("api/v1/").unwrap());
    assert!(downloaded.bytes == fs::read(studio.path("ComfyUI/models/loras/smiley-best.safetensors")).unwrap());

    browser.click_on("#best a", "Try");
    browser.fill("#try [name=prompt]", HOSTILE);
    browser.click_on(BUTTON, "Generate");
    wait_for_images(&browser, "#tried .sample img", 1);
    browser.fill("#try [name=strengths]", &format!("0.5, 1{ENTER}"));
    wait_for_images(&browser, "#tried .grid img", 1);
    browser.wait_for("#tried figcaption", HOSTILE);
    assert_is_sound(&browser);
    browser.click_on(".tabs a", "Log");
    browser.wait_for("#log", "The best is");
    browser.click_on(".tabs a", "Config");
    browser.wait_for("#config", "max_train_steps = 100000");
}

#[test]
#[ignore = "needs Chromium"]
fn a_dropped_folder_becomes_a_dataset_that_is_captioned_edited_and_weeded() {
    let studio = with_demo();
    studio.copy_folder(&fixture("captioners/wd_vit"), "tagger");
    let hostile_name = if cfg!(windows) { "a&b #1" } else { "<img src=x> &amp; #1%" };
    studio.image(&format!("smileys/{hostile_name}.png"), 900, 60);
    studio.image("smileys/control/smiley-1.png", 64, 64);
    studio.write("smileys/smiley-2.txt", HOSTILE);
    let caption =
        |stem: &str| fs::read_to_string(studio.path(&format!("work/datasets/smileys/{stem}.txt"))).unwrap_or_default();
    let server = Server::start(&studio);
    let browser = open(&server.address, &server, "datasets");
    browser.wait_for(".empty", "Drop images");
    browser.drop_files(&[&studio.path("smileys")]);
    browser.wait_for("main", "7 images, 1 without a caption");
    wait_for_images(&browser, "#gallery img", 8);
    browser.wait_for("[data-name='smiley-1.png'] .pictures", "control");
    assert_eq!(browser.value("all('#gallery textarea')[2].value"), HOSTILE);
    browser.wait_for("#gallery .name", hostile_name);

    // One image has a control and the others have none.
    browser.wait_for("#check .bad", "control");
    browser.wait_for("[data-name='smiley-2.png'] .flaws", "would stop a run");
    browser.click("[data-name='smiley-1.png'] input");
    browser.click_on(BUTTON, "Delete");
    browser.wait_for("#gallery .flaws", "over a third is cropped");
    browser.wait_for("#check", "warnings");
    assert!(browser.value("parseFloat(all('#gallery .crop')[0].style.left)").as_f64() > Some(15.0));
    assert_is_sound(&browser);

    browser.fill("[data-name='smiley-3.png'] textarea", &format!("a wink, yellow{TAB}"));
    browser.wait_for("[data-name='smiley-3.png'] .status", "Saved");
    assert_eq!(caption("smiley-3"), "a wink, yellow");
    browser.fill("input[type=search]", "WINK");
    browser.wait("all('#gallery li').length == 1");
    browser.click_on(BUTTON, "Edit tags");
    browser.fill("#add-tags", &format!("ohwx{ENTER}"));
    browser.wait("all('#gallery textarea')[0].value == 'a wink, yellow, ohwx'");
    assert!(!caption("smiley-4").contains("ohwx"));
    browser.click_on(BUTTON, "Undo");
    browser.wait("all('#gallery textarea')[0].value == 'a wink, yellow'");

    studio.write("work/datasets/smileys/smiley-3.txt", "from elsewhere");
    browser.fill("[data-name='smiley-3.png'] textarea", &format!("a wink{TAB}"));
    browser.click_on(BUTTON, "Keep mine");
    browser.wait_for("[data-name='smiley-3.png'] .status", "Saved");
    assert_eq!(caption("smiley-3"), "a wink");

    browser.click_on(BUTTON, "Write captions");
    browser.fill("#captioner", "tagger");
    browser.fill("dialog [name=trigger_word]", &format!("sks{ENTER}"));
    browser.fill("input[type=search]", "sks");
    browser.wait_for("#gallery .name", hostile_name);
    assert!(caption(hostile_name).starts_with("sks"));

    browser.click_on(BUTTON, "Bin");
    browser.click_on(IN_DIALOG, "Put back");
    browser.wait_for("main", "7 images ·");
    studio.write("more.zip", zip_of(&[("new.png", &fs::read(studio.path("img/2_cat/0.png")).unwrap())]));
    browser.type_in("input[type=file]", studio.path("more.zip").to_str().unwrap());
    browser.wait_for("main", "8 images");

    browser.click_on("nav a", "Datasets");
    browser.click_on(BUTTON, "Use a folder of this machine");
    browser.wait_for("dialog .folders", "Up");
    browser.fill("dialog input", studio.path("").to_str().unwrap());
    browser.click_on(IN_DIALOG, "img/");
    browser.wait_for("dialog .folders", "2_cat/");
    browser.click_on(IN_DIALOG, "Use this folder");
    browser.wait_for("main", "4 images ·");
    browser.click_on("nav a", "Datasets");
    wait_for_images(&browser, "#datasets img", 8);
    assert_is_sound(&browser);
}

#[test]
#[ignore = "needs Chromium"]
fn a_new_run_is_drafted_checked_as_it_is_typed_swept_and_compared() {
    let studio = with_demo();
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"path": "smileys"}));
    let browser = open(&server.address, &server, &dataset);
    browser.click_on(BUTTON, "Train on this");
    browser.wait_for("#plan", "600");
    browser.fill("#options [type=search]", "trigger");
    browser.fill("#option-trigger_word", "earlier");
    browser.wait("all('#toml')[0].value.includes('earlier')");
    browser.fill("#options [type=search]", "network");
    browser.fill("#wishes [name=trigger_word]", "ohwx");
    browser.wait("all('#toml')[0].value.includes('trigger_word = \"ohwx\"')");

    browser.fill("#option-network_dim", "many");
    browser.wait_for("#option-network_dim-messages", "must be a whole number");
    browser.fill("#option-network_dim", "4");
    browser.fill("#options [type=search]", "max_train");
    browser.fill("#option-max_train_steps", "3");
    browser.fill("#options [type=search]", "warm");
    browser.wait_for(".option", "lr_warmup_steps");
    browser.fill("#option-lr_warmup_steps", "2");
    browser.wait("/max_train_steps = 3\\n[^]*lr_warmup_steps = 2/.test(all('#toml')[0].value)");
    let config = browser
        .value("all('#toml')[0].value")
        .as_str()
        .unwrap()
        .replace("output_name = \"smileys\"", "output_name = '<b>cat'");
    browser.fill("#toml", &config.replace("max_train_steps = 3", "max_train_steps = 4"));
    browser.fill("#options [type=search]", "max_train");
    browser.wait("all('#option-max_train_steps')[0].value == 4");
    browser.wait_for("#plan:not([aria-busy]) dd", "4 in 1 epoch");
    assert_is_sound(&browser);

    // It holds the device, so that the others wait.
    server.passes_step(&server.queue(&demo_config(&studio, "max_train_steps = 1000000")), 0);
    browser.click("#sweep summary");
    browser.fill("#sweep-values-0", "0,001 0,002");
    browser.click_on(BUTTON, "Queue 2 runs");
    browser.wait_for("#refusals", "learning_rate");
    browser.fill("#sweep-values-0", "1e-3, 2e-3");
    browser.click_on(BUTTON, "Queue 2 runs");
    browser.wait("all('#queue .run').length == 3");
    browser.click("#queue .run:last-child [aria-label='Start it earlier']");
    browser.wait_for("#queue .run:nth-child(2)", "cat_2e-3");
    assert_is_sound(&browser);
    browser.click_on("#queue .run:first-child button", "Stop");
    browser.wait("all('#ended .finished').length == 2");

    browser.click("#ended .run:nth-child(1) input");
    browser.click("#ended .run:nth-child(2) input");
    browser.click_on(BUTTON, "Compare");
    browser.wait_for("#differences", "learning_rate");
    browser.wait_for("#charts .legend", "<b>cat_1e-3");
    wait_for_images(&browser, "#samples img", 2);
    assert_is_sound(&browser);
}

#[test]
#[ignore = "needs Chromium"]
fn a_failed_run_is_cloned_and_mended_by_keyboard_and_a_config_is_dropped_in() {
    let studio = with_demo();
    let server = Server::start(&studio);
    let run = server.queue(&demo_config(&studio, "optimizer_type = 'SGD'\nlearning_rate = 1e30\nmax_train_steps = 9"));
    let browser = open(&server.address, &server, &run);
    browser.wait_for("#notices .bad", "learning_rate");
    assert_is_sound(&browser);
    let tab_to = |is_wanted: &str| {
        let reached = (0..80).any(|_| {
            browser.press(TAB);
            browser.value(&format!("(own => {is_wanted})(document.activeElement)")) == true
        });
        assert!(reached, "{is_wanted}");
    };
    tab_to("own.textContent == 'Clone'");
    browser.press(ENTER);
    browser.wait_for("#plan", "Steps");
    tab_to("own.id == 'option-learning_rate'");
    "0.001".chars().for_each(|key| browser.press(key));
    tab_to("own.id == 'start'");
    browser.press(ENTER);
    browser.wait_for("#state", "finished");
    browser.wait_for("#best", "Last checkpoint: last.safetensors");

    browser.click_on(BUTTON, "New run");
    browser.wait_for(".empty", "drop in a config");
    studio.write(
        "run.sh",
        "accelerate launch train_network.py --network_dim 12 --train_data_dir smileys --resolution 64",
    );
    browser.drop_files(&[&studio.path("run.sh")]);
    browser.wait_for("#origin", "Imported from run.sh");
    browser.wait_for("#option-pretrained_model_name_or_path-messages", "is not set");
    assert_eq!(browser.value("all('#option-network_dim')[0].value"), "12");
}

#[test]
#[ignore = "needs Chromium"]
fn models_are_added_and_downloaded_and_the_machine_is_checked() {
    let studio = Studio::new();
    studio.copy_folder(&fixture("sdxl"), "served");
    fs::copy(repository("examples/demo/base.safetensors"), studio.place("ComfyUI/models/checkpoints/demo.safetensors"))
        .unwrap();
    let (hub, _) = serve(studio.path("served"));
    let server = Server::with(&studio, Server::command(&studio, "--port 0").env("HF_ENDPOINT", &hub));
    let browser = Browser::start();
    browser.visit(&format!("{}/#/models", server.address));
    browser.fill("input", &format!("{}{ENTER}", server.token));
    browser.click_on("nav a", "Models");
    browser.wait_for(".empty", "No model");
    browser.click_on(BUTTON, "Add a folder");
    browser.wait_for("dialog .folders", "Up");
    browser.fill("dialog input", &format!("nowhere{ENTER}"));
    browser.wait_for("dialog .bad", "is no folder");
    browser.fill("dialog input", &format!("ComfyUI{ENTER}"));
    browser.wait_for("#models", "demo.safetensors");
    browser.fill("#hub-id", &format!("owner/tiny{ENTER}"));
    browser.wait_for("#downloads", "finished");
    browser.wait_for("#models", "in the Hub's cache");
    assert_is_sound(&browser);

    browser.click_on("nav a", "Machine");
    browser.click_on("#devices [data-backend=cpu] button", "Check");
    browser.wait_for("#summary", "checks passed");
    browser.click_on("#devices [data-backend=cpu] button", "Benchmark");
    browser.wait_for("#jobs", "bench sdxl");
    browser.click_on("#jobs button", "Stop");
    browser.wait_for("#summary", "$ bench sdxl");
    assert_is_sound(&browser);
    browser.click("#theme");
    assert_eq!(browser.value("getComputedStyle(document.documentElement).colorScheme"), "dark");
}
