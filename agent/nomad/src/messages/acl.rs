//! Resolving a user's token. Each call is made with that token.

use std::collections::BTreeMap;

use super::Empty;

requests! {
    Identify = "ACL.WhoAmI" -> WhoAmI;
    ReadRoles = "ACL.GetRolesByID" -> Roles;
    ReadPolicies = "ACL.GetPolicies" -> Policies;
    ReadClaimPolicies = "ACL.GetClaimPolicies" -> Policies;
}

outgoing! {
    pub struct Identify {}

    pub struct ReadRoles {
        #[serde(rename = "ACLRoleIDs")]
        pub ids: Vec<String>,
    }

    pub struct ReadPolicies {
        pub names: Vec<String>,
    }

    /// Reads the policies of a workload identity.
    pub struct ReadClaimPolicies {}
}

incoming! {
    pub struct WhoAmI {
        pub identity: Identity,
    }

    pub struct Identity {
        #[serde(rename = "ACLToken")]
        pub token: Option<Token>,
        pub claims: Option<Empty>,
    }

    pub struct Token {
        #[serde(rename = "AccessorID")]
        pub accessor: String,
        #[serde(rename = "Type")]
        pub kind: String,
        pub policies: Vec<String>,
        pub roles: Vec<Link>,
    }

    pub struct Link {
        #[serde(rename = "ID")]
        pub id: String,
        pub name: String,
    }

    pub struct Roles {
        #[serde(rename = "ACLRoles")]
        pub roles: BTreeMap<String, Role>,
    }

    pub struct Role {
        pub policies: Vec<Link>,
    }

    pub struct Policies {
        pub policies: BTreeMap<String, Policy>,
    }

    pub struct Policy {
        /// The policy's source text.
        pub rules: String,
    }
}
