//! The schema with which a driver describes its own configuration, and that of its tasks.

use std::collections::BTreeMap;

messages! {
    /// Exactly one field is set.
    pub struct Spec {
        #[prost(message, optional)]
        pub object: Option<Object>,
        #[prost(message, optional)]
        pub array: Option<Array>,
        #[prost(message, optional)]
        pub attribute: Option<Attribute>,
        #[prost(message, optional, boxed)]
        pub block: Option<Box<Block>>,
        /// A block whose keys are free, and whose values all have one type.
        #[prost(message, optional)]
        pub block_attributes: Option<Attribute>,
        #[prost(message, optional, boxed)]
        pub block_list: Option<Box<Blocks>>,
        #[prost(message, optional, boxed)]
        pub block_set: Option<Box<Blocks>>,
        #[prost(message, optional, boxed)]
        pub block_map: Option<Box<BlockMap>>,
        #[prost(message, optional, boxed)]
        pub with_default: Option<Box<WithDefault>>,
        #[prost(message, optional)]
        pub literal: Option<Literal>,
    }

    pub struct Object {
        #[prost(btree_map = "string, message")]
        pub members: BTreeMap<String, Spec>,
    }

    pub struct Array {
        #[prost(message, repeated)]
        pub items: Vec<Spec>,
    }

    pub struct Attribute {
        #[prost(string)]
        pub name: String,
        /// A type as HCL writes it, such as `list(string)`.
        #[prost(string)]
        pub kind: String,
        #[prost(bool)]
        pub is_required: bool,
    }

    pub struct Block {
        #[prost(string)]
        pub name: String,
        #[prost(bool)]
        pub is_required: bool,
        #[prost(message, optional, boxed)]
        pub body: Option<Box<Spec>>,
    }

    pub struct Blocks {
        #[prost(string)]
        pub name: String,
        #[prost(uint64)]
        pub min: u64,
        /// Zero for no limit.
        #[prost(uint64)]
        pub max: u64,
        #[prost(message, optional, boxed)]
        pub body: Option<Box<Spec>>,
    }

    pub struct BlockMap {
        #[prost(string)]
        pub name: String,
        #[prost(string, repeated)]
        pub labels: Vec<String>,
        #[prost(message, optional, boxed)]
        pub body: Option<Box<Spec>>,
    }

    pub struct WithDefault {
        #[prost(message, optional, boxed)]
        pub primary: Option<Box<Spec>>,
        #[prost(message, optional, boxed)]
        pub fallback: Option<Box<Spec>>,
    }

    pub struct Literal {
        #[prost(string)]
        pub expression: String,
    }
}
