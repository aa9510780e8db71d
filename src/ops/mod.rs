//! The operators. Each checks its node when a model loads, and turns its inputs' shapes into launches.

pub mod attention;
mod attributes;
mod broadcast;
mod formula;
mod gather;
pub mod group_router;
mod head_product;
mod integers;
pub mod layer;
pub mod layout;
mod map;
mod node;
pub mod norm;
mod options;
mod placing;
pub mod planner;
pub mod recurrent;
mod rotary;
mod rowwise;
mod sample;
mod schema;
mod shape;
mod shapes;
mod split;
mod tensor;

pub use attributes::{Attribute, Attributes};
pub use formula::Formula;
pub use map::{Arithmetic, Map, Unary};
pub use node::{Input, Node};
pub use norm::Norm;
pub use options::{Options, SESSION_PREFIX};
pub use placing::Placing;
pub use schema::{Loader, Operator, Output, Setup, check};
pub use shape::{Dims, Shape, at_most, product, with_width};
pub use tensor::{Element, Integers, Tensor};

// Each is named as in ONNX files.
recurrent::operators_and! {
    MatMulNBits => layer::MATMUL_NBITS,
    QMoE => layer::QMOE,
    MoE => layer::MOE,
    MatMul => layer::MATMUL,
    Gemm => layer::GEMM,
    DequantizeLinear => layer::DEQUANTIZE,
    GroupQueryAttention => attention::SCHEMA,
    PagedAttention => attention::PAGED,
    NibblePagedAttention => attention::OWN_PAGED,
    MoEGroupRouter => group_router::SCHEMA,
    SimplifiedLayerNormalization => norm::NORM,
    SkipSimplifiedLayerNormalization => norm::SKIP_NORM,
    Gather => gather::GATHER,
    GatherBlockQuantized => gather::QUANTIZED,
    Add => map::ADD,
    Sub => map::SUB,
    Mul => map::MUL,
    Div => map::DIV,
    GatedAdd => map::GATED_ADD,
    Clip => map::CLIP,
    Neg => map::NEG,
    Reciprocal => map::RECIPROCAL,
    Exp => map::EXP,
    Log => map::LOG,
    Relu => map::RELU,
    Sigmoid => map::SIGMOID,
    Softplus => map::SOFTPLUS,
    Tanh => map::TANH,
    Gelu => map::GELU,
    Cast => map::CAST,
    Reshape => shapes::RESHAPE,
    Shape => shapes::SHAPE,
    Split => split::SCHEMA,
    Unsqueeze => shapes::UNSQUEEZE,
    Slice => integers::SLICE,
    Transpose => layout::TRANSPOSE,
    Concat => layout::CONCAT,
    ConstantOfShape => layout::CONSTANT_OF_SHAPE,
    Softmax => rowwise::SOFTMAX,
    LpNormalization => rowwise::LP_NORM,
    ReduceSum => rowwise::REDUCE_SUM,
    TopK => rowwise::TOP_K,
    GatherElements => rowwise::GATHER_ELEMENTS,
    ScatterElements => rowwise::SCATTER_ELEMENTS,
    RotaryEmbedding => rotary::ROTARY,
    MRotaryEmbedding => rotary::MULTIMODAL,
    Einsum => head_product::SCHEMA,
    NibbleSample => sample::SCHEMA,
}
