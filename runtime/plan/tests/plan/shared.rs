//! Weights in a file of their own.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use sinter_plan::*;

use crate::example::{assert_fails, write};

const NAME: &str = "host.weights";

fn share(folder: &Path, weights: &[u8]) -> Blob {
    let mut writer = PlanWriter::create(folder.join("unfinished.plan")).unwrap();
    let mut blob = writer.begin_shared_blob(NAME, weights.len() as u64).unwrap();
    blob.append(weights).unwrap();
    blob.finish().unwrap()
}

fn plan_with(folder: &Path, blob: &Blob) -> Result<PlanFile, PlanError> {
    let path = folder.join("model.plan");
    write(&path, b"own", |manifest| {
        (manifest.devices[0].weights_bytes, manifest.devices[0].weights) = (blob.bytes, Some(blob.clone()));
    })?;
    PlanFile::open(path)
}

#[test]
fn a_later_plan_finds_them_and_every_check_covers_them() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, path) = (folder.path(), folder.path().join(NAME));
    let blob = share(folder, b"weights");
    let later = PlanWriter::create(folder.join("later.plan")).unwrap();
    assert_eq!([later.shared_blob(NAME, 7), later.shared_blob(NAME, 8)], [Some(blob.clone()), None]);

    let plan = plan_with(folder, &blob).unwrap();
    let mut watch = plan.watch(&blob).unwrap();
    assert_eq!(plan.read(&blob).unwrap(), b"weights");
    plan.check().and(watch.check()).unwrap();

    let file = File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"h", 0).and(file.set_modified(std::time::UNIX_EPOCH)).unwrap();
    assert_fails(plan.check(), "the hash of the weights for CPU does not match");
    assert_fails(watch.check(), "host.weights was cut or overwritten");

    share(folder, b"heights");
    assert_fails(PlanFile::open(plan.path()), "does not have the weights of");
    for bytes in [66, 3, 0] {
        File::options().write(true).open(&path).unwrap().set_len(bytes).unwrap();
        assert_fails(PlanFile::open(plan.path()), "host.weights: it is cut off");
    }
    fs::remove_file(path).unwrap();
    assert_fails(PlanFile::open(plan.path()), NAME);
}

#[test]
fn their_file_lies_in_the_plans_folder() {
    let folder = tempfile::tempdir().unwrap();
    let blob = Blob { file: Some(format!("../{NAME}")), ..share(folder.path(), b"weights") };
    assert_fails(plan_with(folder.path(), &blob), "has a folder");
}
