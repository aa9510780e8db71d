//! Runs the model from `write_layer.py` on Nibble's fastest device, through the `ort` crate.
//!
//! Arguments: the plugin, then the model. `ORT_DYLIB_PATH` names `libonnxruntime.so`, such as the one in the PyPI wheel.
//! In a project of your own, depend on `ort` with the features `load-dynamic` and `api-24`.

use std::env;
use std::error::Error;

use ort::session::Session;
use ort::value::Tensor;

const HIDDEN: usize = 128;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, plugin, model] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: provider PLUGIN MODEL".into());
    };
    #[allow(unsafe_code)]
    // SAFETY: no other thread has started. ONNX Runtime reports usage unless this is set before it loads.
    unsafe {
        env::set_var("ORT_DISABLE_TELEMETRY", "1");
    }
    let environment = ort::init_from(env::var("ORT_DYLIB_PATH")?)?.build()?;
    environment.register_ep_library("nibble", plugin)?;

    let find = |name| environment.devices().find(|device| device.ep().is_ok_and(|provider| provider == name));
    let device = find("NibbleCudaExecutionProvider").or_else(|| find("NibbleCpuExecutionProvider"));
    let device = device.ok_or("the plugin offers no device")?;
    let mut session = Session::builder(&environment)?.with_devices([device], None)?.commit_from_file(model)?;

    let x: Vec<f32> = (0..HIDDEN).map(|index| (index as f32).sin()).collect();
    let outputs = session.run(ort::inputs!["x" => Tensor::from_array(([1, HIDDEN], x))?])?;
    let (_, y) = outputs["y"].try_extract_tensor::<f32>()?;
    println!("{} {} {} {}", y[0], y[1], y[2], y[3]);
    Ok(())
}
