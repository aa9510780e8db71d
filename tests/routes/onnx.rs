//! The few ONNX messages that the tests write.

use prost::Message;

pub const F32: i32 = 1;
pub const U8: i32 = 2;
pub const BOOL: i32 = 9;
pub const F16: i32 = 10;
pub const INT4: i32 = 22;

/// Declares protobuf messages, a line per field.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = ($($encoding:tt)*),)* })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        pub struct $name { $(#[prost($($encoding)*)] pub $field: $type,)* }
    )*};
}

messages! {
    Model {
        ir_version: i64 = (int64, tag = "1"),
        graph: Graph = (message, required, tag = "7"),
        opsets: Vec<Opset> = (message, repeated, tag = "8"),
    }
    Opset {
        domain: String = (string, tag = "1"),
        version: i64 = (int64, tag = "2"),
    }
    Graph {
        nodes: Vec<Node> = (message, repeated, tag = "1"),
        name: String = (string, tag = "2"),
        constants: Vec<Tensor> = (message, repeated, tag = "5"),
        inputs: Vec<Value> = (message, repeated, tag = "11"),
        outputs: Vec<Value> = (message, repeated, tag = "12"),
    }
    Node {
        inputs: Vec<String> = (string, repeated, tag = "1"),
        outputs: Vec<String> = (string, repeated, tag = "2"),
        op: String = (string, tag = "4"),
        attributes: Vec<Attribute> = (message, repeated, tag = "5"),
        domain: String = (string, tag = "7"),
    }
    Attribute {
        name: String = (string, tag = "1"),
        int: Option<i64> = (int64, optional, tag = "3"),
        graph: Option<Graph> = (message, optional, tag = "6"),
        kind: i32 = (int32, tag = "20"),
    }
    Tensor {
        dims: Vec<i64> = (int64, repeated, tag = "1"),
        element: i32 = (int32, tag = "2"),
        name: String = (string, tag = "8"),
        bytes: Vec<u8> = (bytes, tag = "9"),
    }
    Value {
        name: String = (string, tag = "1"),
        kind: Type = (message, required, tag = "2"),
    }
    Type {
        tensor: TensorType = (message, required, tag = "1"),
    }
    TensorType {
        element: i32 = (int32, tag = "1"),
        shape: Option<Shape> = (message, optional, tag = "2"),
    }
    Shape {
        dims: Vec<Dimension> = (message, repeated, tag = "1"),
    }
    Dimension {
        size: Option<i64> = (int64, optional, tag = "1"),
    }
}

/// With `dims` of `None` the rank is unknown.
pub fn value(name: &str, element: i32, dims: Option<&[Option<i64>]>) -> Value {
    let shape = dims.map(|dims| Shape { dims: dims.iter().map(|&size| Dimension { size }).collect() });
    Value { name: name.into(), kind: Type { tensor: TensorType { element, shape } } }
}

pub fn tensor(name: &str, element: i32, dims: &[i64], bytes: Vec<u8>) -> Tensor {
    Tensor { dims: dims.into(), element, name: name.into(), bytes }
}

pub fn node(op: &str, inputs: &[&str], output: &str, attributes: &[(&str, i64)]) -> Node {
    let attribute =
        |&(name, value): &(&str, i64)| Attribute { name: name.into(), int: Some(value), graph: None, kind: 2 };
    Node {
        inputs: inputs.iter().map(|&name| name.into()).collect(),
        outputs: vec![output.into()],
        op: op.into(),
        attributes: attributes.iter().map(attribute).collect(),
        domain: if ["MatMulNBits", "QMoE", "MoE"].contains(&op) { "com.microsoft" } else { "" }.into(),
    }
}

pub fn branch(name: &str, graph: Graph) -> Attribute {
    Attribute { name: name.into(), int: None, graph: Some(graph), kind: 5 }
}

impl Graph {
    /// A graph whose result is `output`, in f32.
    pub fn new(inputs: Vec<Value>, constants: Vec<Tensor>, nodes: Vec<Node>, output: &str) -> Self {
        Self { nodes, name: output.into(), constants, inputs, outputs: vec![value(output, F32, None)] }
    }

    pub fn into_model(self) -> Model {
        let opsets = [("", 21), ("com.microsoft", 1)].map(|(domain, version)| Opset { domain: domain.into(), version });
        Model { ir_version: 10, graph: self, opsets: opsets.into() }
    }
}
