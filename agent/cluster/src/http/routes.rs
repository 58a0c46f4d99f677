//! The table of routes, each with the call that it stands for.

use axum::http::Method;

use self::Field::*;
use self::Shape::*;
use super::request::Asked;
use super::{Error, Result};

pub struct Route {
    /// `PUT` also stands for `POST`.
    verb: &'static str,
    /// A placeholder is named after the argument that it fills.
    pub path: &'static str,
    /// The call's name on a server.
    pub method: &'static str,
    pub shape: Shape,
    pub place: Place,
    pub fields: &'static [Field],
    /// It reads nothing secret or, as with a snapshot, checks a token of its own.
    pub is_public: bool,
}

/// Who serves a call. The variants hold its name on a node.
#[derive(Clone, Copy)]
pub enum Place {
    Servers,
    Here,
    /// This node, unless a parameter names another.
    Node(&'static str),
    /// This node, if it has the allocation.
    Alloc(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Whole,
    /// One field of the answer, even if it is null.
    Part(&'static str),
    /// One field, which is a list.
    List(&'static str),
    /// One field, and what is "not found" if it is null.
    Found(&'static str, &'static str),
    Nothing,
    Registration,
    Variable,
    Stream,
    Events,
    Exec,
    Snapshot,
}

/// Where an argument comes from. A parameter's name is followed by the argument's, which may be a dotted path.
#[derive(Clone, Copy)]
pub enum Field {
    Text(&'static str, &'static str),
    Flag(&'static str, &'static str),
    Number(&'static str, &'static str),
    Json(&'static str, &'static str),
    /// Fields of the body, separated by spaces.
    Body(&'static str),
    /// A field of the body that has another name in the call.
    Renamed(&'static str, &'static str),
    /// The whole body, as bytes.
    Bytes(&'static str),
    /// A value in JSON, unless a later field sets another.
    Fixed(&'static str, &'static str),
}

const fn route(verb: &'static str, path: &'static str, method: &'static str, shape: Shape) -> Route {
    Route { verb, path, method, shape, place: Place::Servers, fields: &[], is_public: false }
}

const fn get(path: &'static str, method: &'static str, shape: Shape) -> Route {
    route("GET", path, method, shape)
}

const fn put(path: &'static str, method: &'static str) -> Route {
    route("PUT", path, method, Whole)
}

impl Route {
    const fn with(self, fields: &'static [Field]) -> Self {
        Self { fields, ..self }
    }

    const fn on(self, place: Place) -> Self {
        Self { place, ..self }
    }

    const fn giving(self, shape: Shape) -> Self {
        Self { shape, ..self }
    }

    const fn public(self) -> Self {
        Self { is_public: true, ..self }
    }

    pub fn is_shared_with_browsers(&self) -> bool {
        self.verb == "GET" && self.path.starts_with("/v1/client/")
    }

    /// The name of the path's placeholder.
    pub fn subject(&self) -> Option<&'static str> {
        Some(self.path.split_once('{')?.1.split_once('}')?.0)
    }

    /// What stands for the placeholder, if the path is this route's.
    fn matches<'a>(&self, path: &'a str) -> Option<&'a str> {
        let Some((prefix, rest)) = self.path.split_once('{') else {
            return (path == self.path).then_some("");
        };
        let (name, suffix) = rest.split_once('}')?;
        let subject =
            path.strip_prefix(prefix)?.strip_suffix(suffix).filter(|subject| !subject.is_empty())?;
        match name {
            "JobID" | "Path" => Some(subject),
            // A registration's id follows its service's name.
            "ID" => Some(subject.split_once('/')?.1),
            _ => Some(subject).filter(|subject| !subject.contains('/')),
        }
    }
}

const ALL: &[Field] = &[Flag("all", "All")];
const PATH: &[Field] = &[Fixed("Path", "\"/\""), Text("path", "Path")];
const REGISTER: &[Field] = &[Body(
    "EnforceIndex JobModifyIndex PolicyOverride PreserveCounts PreserveResources EvalPriority Submission",
)];
const STOP: &[Field] = &[
    Flag("purge", "Purge"),
    Flag("global", "Global"),
    Flag("no_shutdown_delay", "NoShutdownDelay"),
    Number("eval_priority", "EvalPriority"),
];
const VERSIONS: &[Field] =
    &[Flag("diffs", "Diffs"), Number("diff_version", "DiffVersion"), Text("diff_tag", "DiffTagName")];
const ALLOC_LIST: &[Field] = &[
    Fixed("Fields.TaskStates", "true"),
    Flag("task_states", "Fields.TaskStates"),
    Flag("resources", "Fields.Resources"),
];
const LOGS: &[Field] = &[
    Text("task", "Task"),
    Text("type", "LogType"),
    Flag("follow", "Follow"),
    Flag("plain", "PlainText"),
    Fixed("Origin", "\"start\""),
    Text("origin", "Origin"),
    Number("offset", "Offset"),
];
const FOLLOW_FILE: &[Field] = &[
    Text("path", "Path"),
    Fixed("Follow", "true"),
    Flag("follow", "Follow"),
    Fixed("Origin", "\"start\""),
    Text("origin", "Origin"),
    Number("offset", "Offset"),
];
const READ_FILE: &[Field] = &[
    Text("path", "Path"),
    Fixed("PlainText", "true"),
    Fixed("Origin", "\"start\""),
    Number("offset", "Offset"),
    Number("limit", "Limit"),
];
const EXEC: &[Field] = &[Text("task", "Task"), Flag("tty", "Tty"), Json("command", "Cmd")];
const ACTION: &[Field] =
    &[Text("task", "Task"), Flag("tty", "Tty"), Text("action", "Action"), Text("allocID", "AllocID")];
const MONITOR: &[Field] = &[
    Fixed("LogLevel", "\"INFO\""),
    Text("log_level", "LogLevel"),
    Flag("log_json", "LogJSON"),
    Flag("plain", "PlainText"),
];

/// The first match counts, so a job's own route comes after those beneath it.
#[rustfmt::skip]
static ROUTES: &[Route] = &[
    get("/v1/agent/self", "Agent.Self", Whole).on(Place::Here),
    get("/v1/agent/servers", "Agent.Servers", List("Servers")).on(Place::Here),
    get("/v1/agent/host", "Agent.Host", Whole).on(Place::Node("Agent.Host")),
    get("/v1/agent/monitor", "Agent.Monitor", Stream).on(Place::Node("Agent.Monitor")).with(MONITOR),
    get("/v1/agent/members", "Status.Members", Whole),
    get("/v1/status/leader", "Status.Leader", Whole).public(),
    get("/v1/status/peers", "Status.Peers", Whole).public(),
    get("/v1/regions", "Region.List", Whole).public(),
    get("/v1/namespaces", "Namespace.ListNamespaces", List("Namespaces")),
    get("/v1/namespace/{Name}", "Namespace.GetNamespace", Found("Namespace", "Namespace")),
    put("/v1/search", "Search.PrefixSearch").with(&[Body("Prefix Context")]),
    get("/v1/event/stream", "Event.Stream", Events).with(&[Number("index", "Index")]),

    get("/v1/client/stats", "ClientStats.Stats", Part("HostStats")).on(Place::Node("ClientStats.Stats")).public(),
    get("/v1/client/metadata", "NodeMeta.Read", Whole).on(Place::Node("NodeMeta.Read")),
    put("/v1/client/metadata", "NodeMeta.Apply").on(Place::Node("NodeMeta.Apply")).with(&[Body("Meta")]),
    route("ANY", "/v1/client/gc", "ClientAllocations.GarbageCollectAll", Nothing)
        .on(Place::Node("Allocations.GarbageCollectAll")),
    route("ANY", "/v1/client/allocation/{AllocID}/gc", "ClientAllocations.GarbageCollect", Nothing)
        .on(Place::Alloc("Allocations.GarbageCollect")),
    get("/v1/client/allocation/{AllocID}/stats", "ClientAllocations.Stats", Part("Stats"))
        .on(Place::Alloc("Allocations.Stats")).with(&[Text("task", "Task")]),
    get("/v1/client/allocation/{AllocID}/checks", "ClientAllocations.Checks", Part("Results"))
        .on(Place::Alloc("Allocations.Checks")),
    put("/v1/client/allocation/{AllocID}/restart", "ClientAllocations.Restart")
        .on(Place::Alloc("Allocations.Restart")).with(&[Body("TaskName AllTasks")]),
    put("/v1/client/allocation/{AllocID}/signal", "ClientAllocations.Signal")
        .on(Place::Alloc("Allocations.Signal")).with(&[Body("Task Signal")]),
    get("/v1/client/allocation/{AllocID}/exec", "Allocations.Exec", Exec)
        .on(Place::Alloc("Allocations.Exec")).with(EXEC),
    get("/v1/client/allocation/{AllocID}/snapshot", "", Snapshot).public(),
    get("/v1/client/fs/ls/{AllocID}", "FileSystem.List", List("Files")).on(Place::Alloc("FileSystem.List")).with(PATH),
    get("/v1/client/fs/stat/{AllocID}", "FileSystem.Stat", Part("Info")).on(Place::Alloc("FileSystem.Stat")).with(PATH),
    get("/v1/client/fs/logs/{AllocID}", "FileSystem.Logs", Stream).on(Place::Alloc("FileSystem.Logs")).with(LOGS),
    file("/v1/client/fs/cat/{AllocID}").with(READ_FILE),
    file("/v1/client/fs/readat/{AllocID}").with(READ_FILE),
    file("/v1/client/fs/stream/{AllocID}").with(FOLLOW_FILE),

    get("/v1/services", "ServiceRegistration.List", List("Services")).public(),
    get("/v1/service/{ServiceName}", "ServiceRegistration.GetService", List("Services"))
        .with(&[Text("choose", "Choose")]).public(),
    route("DELETE", "/v1/service/{ID}", "ServiceRegistration.DeleteByID", Nothing),

    get("/v1/vars", "Variables.List", List("Data")),
    get("/v1/var/{Path}", "Variables.Read", Found("Data", "variable")),
    put("/v1/var/{Path}", "Variables.Apply").giving(Variable).with(&[Body("Items Lock")]),
    route("DELETE", "/v1/var/{Path}", "Variables.Apply", Variable),

    get("/v1/jobs", "Job.List", List("Jobs")).with(&[Fixed("Fields.Meta", "false"), Flag("meta", "Fields.Meta")]),
    get("/v1/jobs/statuses", "Job.Statuses", List("Jobs")).with(&[Flag("include_children", "IncludeChildren")]),
    put("/v1/jobs", "Job.Register").giving(Registration).with(REGISTER),
    put("/v1/validate/job", "Job.Validate").giving(Registration),
    get("/v1/job/{JobID}/allocations", "Job.Allocations", List("Allocations")).with(ALL),
    get("/v1/job/{JobID}/evaluations", "Job.Evaluations", List("Evaluations")),
    get("/v1/job/{JobID}/deployments", "Job.Deployments", List("Deployments")).with(ALL),
    get("/v1/job/{JobID}/deployment", "Job.LatestDeployment", Part("Deployment")),
    get("/v1/job/{JobID}/summary", "Job.Summary", Found("JobSummary", "job")),
    get("/v1/job/{JobID}/versions", "Job.GetJobVersions", Whole).with(VERSIONS),
    get("/v1/job/{JobID}/submission", "Job.GetJobSubmission", Found("Submission", "job source"))
        .with(&[Number("version", "Version")]),
    get("/v1/job/{JobID}/services", "Job.GetServiceRegistrations", Found("Services", "job")),
    get("/v1/job/{JobID}/actions", "Job.GetActions", List("Actions")),
    get("/v1/job/{JobID}/action", "Allocations.Exec", Exec).on(Place::Alloc("Allocations.Exec")).with(ACTION),
    get("/v1/job/{JobID}/scale", "Job.ScaleStatus", Found("JobScaleStatus", "job")),
    put("/v1/job/{JobID}/scale", "Job.Scale")
        .with(&[Body("Target Count PolicyOverride Message Error Meta JobModifyIndex")]),
    put("/v1/job/{JobID}/dispatch", "Job.Dispatch").with(&[Body("Payload Meta IdPrefixTemplate Priority")]),
    put("/v1/job/{JobID}/dispatch/payload", "Job.Dispatch").with(&[Bytes("Payload")]),
    put("/v1/job/{JobID}/periodic/force", "Periodic.Force"),
    put("/v1/job/{JobID}/evaluate", "Job.Evaluate").with(&[Body("EvalOptions")]),
    put("/v1/job/{JobID}/revert", "Job.Revert").with(&[Body("JobVersion EnforcePriorVersion")]),
    put("/v1/job/{JobID}/stable", "Job.Stable").with(&[Body("JobVersion Stable")]),
    put("/v1/job/{JobID}/plan", "Job.Plan").giving(Registration).with(&[Body("Diff PolicyOverride")]),
    get("/v1/job/{JobID}", "Job.GetJob", Found("Job", "job")),
    put("/v1/job/{JobID}", "Job.Register").giving(Registration).with(REGISTER),
    route("DELETE", "/v1/job/{JobID}", "Job.Deregister", Whole).with(STOP),

    get("/v1/allocations", "Alloc.List", List("Allocations")).with(ALLOC_LIST),
    get("/v1/allocation/{AllocID}", "Alloc.GetAlloc", Found("Alloc", "alloc")),
    get("/v1/allocation/{AllocID}/services", "Alloc.GetServiceRegistrations", Found("Services", "allocation")),
    get("/v1/allocation/{AllocID}/checks", "ClientAllocations.Checks", Part("Results"))
        .on(Place::Alloc("Allocations.Checks")),
    put("/v1/allocation/{AllocID}/stop", "Alloc.Stop")
        .with(&[Flag("no_shutdown_delay", "NoShutdownDelay"), Flag("reschedule", "Reschedule")]),

    get("/v1/evaluations", "Eval.List", List("Evaluations"))
        .with(&[Text("job", "FilterJobID"), Text("status", "FilterEvalStatus")]),
    get("/v1/evaluation/{EvalID}", "Eval.GetEval", Found("Eval", "eval")).with(&[Flag("related", "IncludeRelated")]),
    get("/v1/evaluation/{EvalID}/allocations", "Eval.Allocations", List("Allocations")),
    get("/v1/deployments", "Deployment.List", List("Deployments")),
    get("/v1/deployment/{DeploymentID}", "Deployment.GetDeployment", Found("Deployment", "deployment")),
    get("/v1/deployment/allocations/{DeploymentID}", "Deployment.Allocations", List("Allocations")),

    get("/v1/nodes", "Node.List", List("Nodes")).with(&[Flag("resources", "Fields.Resources"), Flag("os", "Fields.OS")]),
    get("/v1/node/pools", "NodePool.List", List("NodePools")),
    get("/v1/node/{NodeID}", "Node.GetNode", Found("Node", "node")),
    get("/v1/node/{NodeID}/allocations", "Node.GetAllocs", List("Allocs")),
    put("/v1/node/{NodeID}/drain", "Node.UpdateDrain")
        .with(&[Body("MarkEligible Meta"), Renamed("DrainSpec", "DrainStrategy")]),
    put("/v1/node/{NodeID}/eligibility", "Node.UpdateEligibility").with(&[Body("Eligibility")]),
    put("/v1/node/{NodeID}/evaluate", "Node.Evaluate"),
];

const fn file(path: &'static str) -> Route {
    get(path, "FileSystem.Stream", Stream).on(Place::Alloc("FileSystem.Stream"))
}

/// Returns the route, and what stands for its placeholder.
pub fn find(asked: &Asked) -> Result<(&'static Route, String)> {
    let verb = match asked.head.method {
        Method::POST => "PUT",
        Method::OPTIONS if asked.path.starts_with("/v1/client/") => "GET",
        ref other => other.as_str(),
    };
    let matching: Vec<_> =
        ROUTES.iter().filter_map(|route| Some((route, route.matches(&asked.path)?))).collect();
    // A job's id may hold slashes, so a route that we lack could pass for one.
    let is_lacking = asked.path.starts_with("/v1/job/") && asked.path.ends_with("/tag");
    let first = matching.first().map(|(route, _)| route.path).filter(|_| !is_lacking);
    let found =
        matching.iter().find(|(route, _)| Some(route.path) == first && [verb, "ANY"].contains(&route.verb));
    found.map(|(route, subject)| (*route, (*subject).to_owned())).ok_or_else(|| {
        let status = if first.is_some() { 405 } else { 404 };
        let advice = if asked.path.starts_with("/v1/agent/") { "" } else { "; ask one of the servers" };
        Error(status, format!("Taskward does not support {} {}{advice}", asked.head.method, asked.path))
    })
}
