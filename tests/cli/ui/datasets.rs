//! Datasets, through the API.

use std::fs;

use serde_json::{Value, json};

use super::server::*;
use crate::support::*;

fn names(dataset: &Value) -> Vec<&str> {
    dataset["images"].as_array().unwrap().iter().map(|image| image["name"].as_str().unwrap()).collect()
}

fn images(studio: &Studio) -> [Vec<u8>; 4] {
    [0, 1, 2, 3].map(|index| fs::read(studio.path(&format!("img/2_cat/{index}.png"))).unwrap())
}

#[test]
fn an_upload_replaces_nothing_and_keeps_each_caption_with_its_image() {
    let studio = Studio::new();
    let [first, second, third, fourth] = images(&studio);
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"name": "cats"}));
    let zip = zip_of(&[
        ("My cats/a.png", &first),
        ("My cats/a.txt", b"first"),
        ("My cats/control/a.png", &second),
        ("My cats/notes.pdf", b"x"),
        ("My cats/.DS_Store", b"x"),
        ("__MACOSX/My cats/._a.png", b"x"),
    ]);
    let added = server.upload(&dataset, &[("cats.ZIP", &zip)]).json();
    assert!(added["images"] == 1 && added["left_out"].as_array().unwrap().len() == 1, "{added}");
    assert!(added["left_out"][0].as_str().unwrap().contains("notes.pdf"));
    assert_eq!(server.upload(&dataset, &[("cats.zip", &zip)]).json()["repeated"], 3);

    let more: [(&str, &[u8]); 4] =
        [("A.jpg", &third), ("A.txt", b"third"), ("A-masklabel.png", &fourth), ("a-2.png", &fourth)];
    let added = server.upload(&dataset, &more).json();
    assert_eq!([&added["images"], &added["renamed"]], [2, 1]);
    let shown = server.get(&dataset);
    assert_eq!(names(&shown), ["A-3.jpg", "a-2.png", "a.png"]);
    let [renamed, _, original] = [0, 1, 2].map(|index| &shown["images"][index]);
    assert_eq!([&renamed["caption"], &renamed["mask"]["name"]], ["third", "A-3-masklabel.png"]);
    assert_eq!([&original["caption"], &original["controls"][0]["name"]], ["first", "control/a.png"]);

    let added = server.upload(&dataset, &[("a.txt", b"other"), ("a-2.txt", b"late")]).json();
    assert!(added["left_out"][0].as_str().unwrap().contains("another a.txt"));
    assert_eq!(fs::read(studio.path("work/datasets/cats/a.txt")).unwrap(), b"first");
    assert_eq!(fs::read(studio.path("work/datasets/cats/a-2.txt")).unwrap(), b"late");
    assert_eq!(server.post("datasets", json!({"name": "cats"})).json()["name"], "cats-2");
}

#[test]
fn images_that_share_a_caption_are_both_shown_and_it_stays_with_the_last() {
    let studio = Studio::new();
    let [first, second, ..] = images(&studio);
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"name": "cats"}));
    server.upload(&dataset, &[("a.jpg", &first), ("a.png", &second), ("a.txt", b"a cat")]).json();
    let shown = server.get(&dataset);
    assert_eq!(names(&shown), ["a.jpg", "a.png"]);
    assert!(shown["warnings"][0].as_str().unwrap().contains("both train"));
    server.post(&format!("{dataset}/undo"), json!({})).refuses(409, &["no change of captions"]);
    assert_eq!(server.post(&format!("{dataset}/tags"), json!({"add": "ohwx"})).json()["changed"], 1);
    server.post(&format!("{dataset}/bin"), json!({"names": ["a.jpg"]})).json();
    assert_eq!(server.get(&dataset)["images"][0]["caption"], "a cat, ohwx");
}

#[test]
fn captions_are_edited_alone_and_in_bulk_and_each_edit_can_be_undone() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"path": format!("\"{}\" ", studio.path("img").display())}));
    let read = |index: usize| fs::read_to_string(studio.path(&format!("img/2_cat/{index}.txt"))).unwrap();
    let write = |caption: &str, was: &str| {
        server.send(
            "PUT",
            &format!("{dataset}/caption"),
            json!({"name": "2_cat/0.png", "caption": caption, "was": was}).to_string(),
        )
    };
    write(HOSTILE, "a cat, pose 0").json();
    assert_eq!([read(0), server.get(&dataset)["images"][0]["caption"].as_str().unwrap().into()], [HOSTILE; 2]);
    write("from another tab", "a cat, pose 0").refuses(409, &["changed elsewhere"]);

    let edit = json!({"names": ["2_cat/1.png", "2_cat/2.png"], "add": "ohwx", "first": true, "remove": "pose 1", "replace": "a cat", "with": "a dog"});
    assert_eq!(server.post(&format!("{dataset}/tags"), edit).json()["changed"], 2);
    assert_eq!([1, 2, 3].map(read), ["ohwx, a dog", "ohwx, a dog, pose 2", "a cat, pose 3"]);
    assert_eq!(server.post(&format!("{dataset}/undo"), json!({})).json()["restored"], 2);
    studio.run("tags img --undo").ok();
    assert_eq!([0, 1].map(read), ["a cat, pose 0", "a cat, pose 1"]);
}

#[test]
fn what_is_deleted_moves_to_a_bin_that_no_run_reads() {
    let studio = Studio::new();
    studio.image("img/2_cat/masks/1.png", 52, 40);
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"path": "img"}));
    let before = ["img/2_cat/1.png", "img/2_cat/1.txt", "img/2_cat/masks/1.png"]
        .map(|file| (file, fs::read(studio.path(file)).unwrap()));
    let deletion = server.post(&format!("{dataset}/bin"), json!({"names": ["2_cat/1.png"]})).json();
    assert!(before.iter().all(|(file, _)| !studio.path(file).exists()));
    assert_eq!(studio.dry_run("")["image_files"], 3);
    assert_eq!(server.get(&format!("{dataset}/bin"))[0]["deletion"], deletion["deletion"]);

    studio.write("img/2_cat/1.txt", "new");
    server.post(&format!("{dataset}/restore"), deletion.clone()).refuses(409, &["2_cat/1.txt"]);
    fs::remove_file(studio.path("img/2_cat/1.txt")).unwrap();
    server.post(&format!("{dataset}/restore"), deletion).json();
    assert!(before.iter().all(|(file, bytes)| fs::read(studio.path(file)).unwrap() == *bytes));

    server.send("DELETE", &dataset, "").json();
    assert!(studio.path("img/2_cat/0.png").exists());
    let own = server.add_dataset(json!({"name": "own"}));
    server.upload(&own, &[("a.png", &before[0].1)]).json();
    let kept = server.send("DELETE", &own, "").json();
    assert_eq!(studio.files(kept["kept"].as_str().unwrap()), ["a.png"]);
    assert_eq!(server.get("datasets"), json!([]));
}

#[test]
fn the_check_gives_each_images_crop_and_flaws_and_follows_changes() {
    let studio = Studio::new();
    studio.image("photos/wide.png", 1000, 64);
    studio.image("photos/inner/square.png", 64, 64);
    studio.write("photos/wide.txt", "wide");
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"path": "photos"}));
    let check = || format!("jobs/{}", server.post(&format!("{dataset}/check"), json!({"resolution": 64})).json()["id"]);
    let job = check();
    server.ends(&job, "finished");
    let images = &server.get(&format!("{dataset}/check"))["images"];
    assert_eq!(
        images["inner/square.png"],
        json!({"width": 64, "height": 64, "crop": [0.0, 0.0, 1.0, 1.0], "warnings": ["no caption"]})
    );
    let [left, _, width, _] = serde_json::from_value::<[f64; 4]>(images["wide.png"]["crop"].clone()).unwrap();
    assert!(width < 0.2 && (2.0 * left + width - 1.0).abs() < 0.01, "{images}");
    assert_eq!(images["wide.png"]["warnings"], json!(["over a third is cropped"]));

    assert_eq!(check(), job);
    studio.write("photos/broken.png", "no image");
    assert!(server.ends(&check(), "failed")["problems"][0].as_str().unwrap().contains("broken.png cannot be decoded"));
    server.fetch(&format!("{dataset}/image?name=broken.png&side=64")).refuses(422, &["cannot be decoded"]);
}

#[test]
fn any_format_is_shown_as_a_small_jpeg() {
    let studio = Studio::new();
    studio.image("photos/a.tiff", 400, 200);
    let server = Server::start(&studio);
    let answer = server.fetch(&format!("{}/image?name=a.tiff&side=100", server.add_dataset(json!({"path": "photos"}))));
    let shown = image::load_from_memory_with_format(&answer.bytes, image::ImageFormat::Jpeg).unwrap();
    assert_eq!((shown.width(), shown.height(), answer.header("content-type")), (100, 50, "image/jpeg"));
}

#[test]
fn a_caption_or_a_mask_never_lands_on_another_image() {
    let studio = Studio::new();
    let [first, second, third, fourth] = images(&studio);
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"name": "cats"}));
    server
        .upload(&dataset, &[("1.png", &first), ("2.txt", b"stale"), ("inner/3.png", &first), ("masks/3.png", &first)])
        .json();
    let zip = zip_of(&[("cats/1.png", &second), ("cats/Icon\r", b"")]);
    let more: [(&str, &[u8]); 6] = [
        ("a.zip", &zip),
        ("1.txt", b"second"),
        ("2.png", &third),
        ("2.txt", b"third"),
        ("inner/3.png", &fourth),
        ("masks/3.png", &third),
    ];
    assert_eq!(server.upload(&dataset, &more).json()["left_out"], json!([]));
    let shown = server.get(&dataset);
    let each =
        shown["images"].as_array().unwrap().iter().map(|own| json!([own["name"], own["caption"], own["mask"]["name"]]));
    let expected = json!([
        ["1-2.png", "second", null],
        ["1.png", "", null],
        ["2-2.png", "third", null],
        ["inner/3-2.png", "", "masks/3-2.png"],
        ["inner/3.png", "", "masks/3.png"],
    ]);
    assert_eq!(Value::from_iter(each), expected);
}

#[test]
fn the_masks_that_are_shown_are_those_that_would_train() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    ["a/1", "a/masks/1", "b/1", "b/masks/1"].iter().for_each(|name| studio.image(&format!("apart/{name}.png"), 32, 32));
    let apart = server.add_dataset(json!({"path": "apart"}));
    server
        .post(&format!("{apart}/check"), json!({"resolution": 32}))
        .refuses(422, &["a/masks", "b/masks", "one folder"]);

    ["a/1", "masks/a/1", "b/1", "masks/b/1"]
        .iter()
        .for_each(|name| studio.image(&format!("together/{name}.png"), 32, 32));
    let together = server.add_dataset(json!({"path": "together"}));
    assert_eq!(server.get(&together)["images"][1]["mask"]["name"], "masks/b/1.png");
    let job = server.post(&format!("{together}/check"), json!({"resolution": 32})).json();
    server.ends(&format!("jobs/{}", job["id"]), "finished");
}
