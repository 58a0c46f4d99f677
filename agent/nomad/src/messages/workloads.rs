//! The calls made on behalf of tasks: for services, variables and identities.

use std::collections::BTreeMap;

use super::{Blocking, Empty};

requests! {
    Register<'_> = "ServiceRegistration.Upsert" -> Empty;
    Deregister<'_> = "ServiceRegistration.DeleteByID" -> Empty;
    FindService<'_> = "ServiceRegistration.GetService" -> Instances;
    ListServices<'_> = "ServiceRegistration.List" -> Catalogs;
    ReadVariable<'_> = "Variables.Read" -> FoundVariable;
    ListVariables<'_> = "Variables.List" -> FoundVariables;
    Sign<'_> = "Alloc.SignIdentities" -> Signed;
}

outgoing! {
    pub struct Register<'a> {
        pub services: &'a [Instance],
    }

    pub struct Deregister<'a> {
        #[serde(rename = "ID")]
        pub id: &'a str,
        pub namespace: &'a str,
    }

    pub struct FindService<'a> {
        pub service_name: &'a str,
        pub namespace: &'a str,
        /// `count|key`, or empty for all of the instances.
        pub choose: &'a str,
        #[serde(flatten)]
        pub blocking: Blocking,
    }

    pub struct ListServices<'a> {
        pub namespace: &'a str,
        #[serde(flatten)]
        pub blocking: Blocking,
    }

    pub struct ReadVariable<'a> {
        pub path: &'a str,
        pub namespace: &'a str,
        #[serde(flatten)]
        pub blocking: Blocking,
    }

    pub struct ListVariables<'a> {
        pub prefix: &'a str,
        pub namespace: &'a str,
        #[serde(flatten)]
        pub blocking: Blocking,
    }

    pub struct Sign<'a> {
        pub identities: [TaskIdentity<'a>; 1],
    }

    pub struct TaskIdentity<'a> {
        #[serde(rename = "AllocID")]
        pub alloc_id: &'a str,
        pub identity_name: &'a str,
        #[serde(rename = "WorkloadIdentifier")]
        pub task: &'a str,
    }
}

incoming! {
    #[derive(PartialEq, serde::Serialize)]
    pub struct Instance {
        #[serde(rename = "ID")]
        pub id: String,
        pub service_name: String,
        pub namespace: String,
        #[serde(rename = "NodeID")]
        pub node_id: String,
        pub datacenter: String,
        #[serde(rename = "JobID")]
        pub job_id: String,
        #[serde(rename = "AllocID")]
        pub alloc_id: String,
        pub tags: Vec<String>,
        pub address: String,
        pub port: u16,
    }

    pub struct Instances {
        pub services: Vec<Instance>,
        pub index: u64,
    }

    pub struct Catalogs {
        /// One for each namespace.
        pub services: Vec<Catalog>,
        pub index: u64,
    }

    pub struct Catalog {
        pub services: Vec<Listed>,
    }

    pub struct Listed {
        pub service_name: String,
        pub tags: Vec<String>,
    }

    /// Nomad's HTTP API has the same shape.
    #[derive(PartialEq, serde::Serialize)]
    pub struct Variable {
        pub namespace: String,
        pub path: String,
        /// Left out of a list.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        pub items: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub create_index: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub modify_index: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub create_time: Option<i64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub modify_time: Option<i64>,
    }

    pub struct FoundVariable {
        pub data: Option<Variable>,
        pub index: u64,
    }

    pub struct FoundVariables {
        pub data: Vec<Variable>,
        pub index: u64,
    }

    pub struct Signed {
        pub signed_identities: Vec<Signature>,
        pub rejections: Vec<Rejection>,
    }

    pub struct Signature {
        #[serde(rename = "JWT")]
        pub token: String,
    }

    pub struct Rejection {
        pub reason: String,
    }
}
