//! Rebuilds when an embedded kernel changes, is added or is removed.

fn main() {
    println!("cargo::rerun-if-changed=kernels");
}
