//! Compiles the proto with protox, so that nobody needs `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=catalog.proto");
    Ok(tonic_prost_build::compile_fds(protox::compile(["catalog.proto"], ["."])?)?)
}
