//! Downloads, from a real web server.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use taskward_tests::{
    Driver, Job, Missing, Node, Process, Running, Task, assert_mentions, installed, mounts_under, names,
    need, program, wait_for, wait_until,
};

const SITE: &str = "http://127.0.0.1:8080";

/// Serves what the script makes, and returns what that prints.
fn serve(node: &Node, script: &str) -> Result<(Running, String), Missing> {
    serve_with(node, script, &[])
}

fn serve_with(node: &Node, script: &str, flags: &[&str]) -> Result<(Running, String), Missing> {
    let (site, busybox) = (node.path("site"), program("busybox")?);
    std::fs::create_dir(&site).expect("create a directory");
    let made = node.spawn(Command::new("sh").args(["-ec", script]).current_dir(&site)).finish().success();
    let server = node.spawn(
        node.outsider(&busybox).args(["httpd", "-f", "-p", "127.0.0.1:8080", "-h"]).arg(site).args(flags),
    );
    wait_until("the server", || TcpStream::connect("127.0.0.1:8080").is_ok());
    Ok((server, made.trim().into()))
}

fn artifact(source: &str, hcl: &str) -> String {
    format!("artifact {{\nsource = {source:?}\n{hcl}\n}}")
}

#[test]
fn files_archives_and_repositories_arrive_and_a_checksum_serves_from_the_cache() {
    let node = need!(Node::start(""));
    need!(program("git"));
    let (server, checksum) = need!(serve(
        &node,
        "mkdir -p app/bin; printf '#!/bin/sh\necho ran\n' > app/bin/run; chmod +x app/bin/run; ln -s bin/run app/link
         tar czf app.tgz app; tar cJf app.tar.xz app; echo '{{ 1 | add 1 }}' | gzip > sum.gz
         cd app; export HOME=$PWD/.. ; git init -q; git config user.name a; git config user.email a@example.com
         git add .; git commit -qm one; git tag v1; git archive -o ../app.zip HEAD; git rm -q link; git commit -qm two
         git clone -q --bare . ../app.git; cd ../app.git; git update-server-info; sha256sum < ../app.tgz | cut -c-64"
    ));
    let summed =
        artifact(&format!("{SITE}/app.tgz"), &format!("options {{ checksum = \"sha256:{checksum}\" }}"));
    let task = Task::shell(
        "cd local; app/link; xz/link; zip/link; git/link; cat two; stat -c %U app/bin kept/app.tgz",
    )
    .by(Driver::Exec);
    let task = [
        summed.clone(),
        artifact(&format!("{SITE}/app.tar.xz//app"), "destination = \"local/xz\""),
        artifact(&format!("{SITE}/app.zip"), "destination = \"$${NOMAD_TASK_DIR}/zip\""),
        artifact(&format!("git::{SITE}/app.git?ref=v1"), "destination = \"local/git\""),
        artifact(&format!("{SITE}/app.tgz?archive=false"), "destination = \"local/kept\""),
        artifact(&format!("{SITE}/sum.gz"), "mode = \"file\"\ndestination = \"local/one\""),
        "template {\nsource = \"local/one\"\ndestination = \"local/two\"\n}".into(),
    ]
    .iter()
    .fold(task, |task, block| task.with(block));
    assert_eq!(node.output_of(Job::batch("all", task)), "ran\nran\nran\nran\n2\nnobody\nnobody\n");

    let restarted = Task::shell("[ -e local/app ] && rm -r local/app && exit 1; echo once").with(&summed);
    drop(server);
    assert_eq!(node.output_of(Job::batch("cached", restarted).restart(1, "10ms", "10m", "fail")), "once\n");
    wait_until("the workspaces to go", || names(node.data_dir().join("fetch")).is_empty());
}

#[test]
fn every_frame_of_a_compressed_file_arrives_and_every_kind_of_checksum_is_taken() {
    let node = need!(Node::start(""));
    let kinds =
        [("gzip", "gz", "md5"), ("bzip2", "bz2", "sha1"), ("xz", "xz", "sha256"), ("zstd", "zst", "sha512")];
    let mut script = String::new();
    for (packer, extension, hash) in kinds {
        need!(program(packer));
        let file = format!("{packer}.{extension}");
        script += &format!("for part in 1 2; do echo $part | {packer}; done > {file}\n");
        script += &format!("echo {file}?checksum={hash}:$({hash}sum < {file} | cut -d' ' -f1)\n");
    }
    let (_server, sources) = need!(serve(&node, &script));
    let task = sources.lines().fold(Task::shell("cd local; cat gzip bzip2 xz zstd"), |task, source| {
        task.with(&artifact(&format!("{SITE}/{source}"), ""))
    });
    assert_eq!(node.output_of(Job::batch("frames", task)), "1\n2\n".repeat(4));
}

#[test]
fn a_server_with_tls_must_be_trusted_unless_the_job_says_otherwise() {
    let (node, openssl) = (need!(Node::start("")), need!(program("openssl")));
    let _plain = need!(serve(
        &node,
        "echo hello > file
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=site \\
           -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    ));
    let options = ["s_server", "-WWW", "-accept", "127.0.0.1:8443", "-key", "key", "-cert", "cert"];
    let _server = node.spawn(node.outsider(&openssl).args(options).current_dir(node.path("site")));
    wait_until("the server", || TcpStream::connect("127.0.0.1:8443").is_ok());
    let job = |name, hcl| {
        Job::batch(name, Task::shell("cat local/file").with(&artifact("https://127.0.0.1:8443/file", hcl)))
    };

    node.submit(job("unknown", ""));
    assert_mentions!(
        node.await_status("unknown", "failed").main().only("Driver Failure").display_message,
        "certificate"
    );
    assert_eq!(node.output_of(job("insecure", "insecure = true")), "hello\n");

    node.kill_both();
    node.spawn_agent(node.command(&["agent"]).env("SSL_CERT_FILE", node.path("site/cert")));
    node.await_agent();
    assert_eq!(node.output_of(job("trusted", "")), "hello\n");
}

#[test]
fn a_bad_artifact_fails_its_task_by_name_and_writes_nothing_outside() {
    let limits =
        "http_max_size = \"100KB\"\ndecompression_size_limit = \"1MB\"\ndecompression_file_count_limit = 100";
    let node = need!(Node::start(&format!("client {{\nartifact {{\n{limits}\n}}\n}}")));
    need!(program("git"));
    let _server = need!(serve(
        &node,
        "head -c 2000000 /dev/zero > large; gzip -k large; mkdir many; (cd many; touch $(seq 100)); tar cf many.tar many
         echo x > x; tar cPf up.tar --transform 's,^,../../../,' x; ln -s /etc out; tar cf link.tar out
         ln -s many in; tar cf through.tar in; tar rf through.tar --transform 's,^,in/,' x; mkfifo pipe; tar cf pipe.tar pipe
         mkdir -p a/b/c; ln -s ../../../x a/b/c/l; tar cf deep.tar a
         export HOME=$PWD; git init -q repo; cd repo; ln -s /etc out; git add out
         git -c user.name=a -c user.email=a@example.com commit -qm one; git clone -q --bare . ../out.git
         cd ../out.git; git update-server-info"
    ));
    for (index, (path, hcl, cause)) in [
        ("missing?token=hunter2", "", "404"),
        ("x?checksum=md5:00000000000000000000000000000000", "", "its checksum is 401b30e3"),
        ("x", "destination = \"../other\"", "outside the task's directories"),
        ("large", "", "`http_max_size`"),
        ("large.gz", "", "`decompression_size_limit`"),
        ("many.tar", "", "`decompression_file_count_limit`"),
        ("up.tar", "", "leads outside"),
        ("link.tar", "", "leads outside"),
        ("deep.tar//a/b/c", "", "its link \"l\" leads outside"),
        ("deep.tar//b", "", "it has no directory \"b\""),
        ("out.git", "", "its link \"out\" leads outside"),
        ("out.git//out", "", "it has no directory \"out\""),
        ("through.tar", "", "beneath a link"),
        ("pipe.tar", "", "not a file"),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("bad-{index}");
        let source = format!("{}{SITE}/{path}", if path.contains(".git") { "git::" } else { "" });
        node.submit(Job::batch(&name, Task::shell("true").with(&artifact(&source, hcl))));
        let alloc = node.await_status(&name, "failed");
        assert_mentions!(alloc.main().only("Driver Failure").display_message, cause);
        assert_eq!(names(node.alloc_dir(&alloc).join("main/local")), [""; 0]);
    }
    assert!(!node.agent_log().contains("hunter2"));
}

#[test]
fn a_stalled_download_holds_up_only_its_task_and_ends_with_a_stop_the_agent_or_its_time() {
    let node = need!(Node::start(""));
    let _silent = TcpListener::bind("127.0.0.1:8080").unwrap();
    node.submit(Job::service("web", Task::shell("true").with(&artifact(&format!("{SITE}/app"), ""))));
    let child = || {
        let processes = || node.pids().into_iter().filter_map(Process::open);
        wait_for("a child that is not root", move || {
            processes().find(|process| process.status("Uid").starts_with("65533\t"))
        })
    };
    node.await_why("web", &["downloading", SITE]);
    node.run_short_job("other");
    let first = child();
    node.kill_both();
    first.await_death();
    node.start_agent();
    let second = child();
    node.cli(&["stop", "web"]).success();
    second.await_death();

    node.kill_both();
    node.configure("client {\nartifact {\nhttp_read_timeout = \"200ms\"\ngit_timeout = \"300ms\"\n}\n}");
    node.start_agent();
    need!(program("git"));
    for (name, prefix, cause) in [("http", "", "longer than 200ms"), ("git", "git::", "longer than 300ms")] {
        node.submit(Job::batch(
            name,
            Task::shell("true").with(&artifact(&format!("{prefix}{SITE}/app"), "")),
        ));
        assert_mentions!(
            node.await_status(name, "failed").main().only("Driver Failure").display_message,
            cause
        );
    }
}

#[test]
fn the_cache_gives_nothing_to_a_job_that_has_only_the_checksum() {
    let node = need!(Node::start(""));
    let script = "echo private > file; echo '/:ada:word' > httpd.conf; sha256sum < file | cut -c-64";
    let (_server, checksum) = need!(serve_with(&node, script, &["-c", "httpd.conf"]));
    let job = |name, source: &str| {
        let block = artifact(source, &format!("options {{ checksum = \"sha256:{checksum}\" }}"));
        Job::batch(name, Task::shell("cat local/file").with(&block))
    };
    assert_eq!(node.output_of(job("owner", "http://ada:word@127.0.0.1:8080/file")), "private\n");

    for (name, source) in
        [("same-place", format!("{SITE}/file")), ("elsewhere", "http://127.0.0.1:1/file".into())]
    {
        node.submit(job(name, &source));
        node.await_status(name, "failed");
    }
}

#[test]
fn a_download_for_secrets_never_touches_the_disk() {
    let node = need!(Node::start(""));
    let server = TcpListener::bind("127.0.0.1:8080").unwrap();
    let task =
        Task::shell("cat secrets/key").with(&artifact(&format!("{SITE}/key"), "destination = \"secrets\""));
    node.submit(Job::batch("job", task));
    let (mut client, _) = server.accept().unwrap();
    BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);

    assert_eq!(mounts_under(&node.data_dir().join("fetch")).len(), 1);
    client.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 7\r\n\r\nhunter2").unwrap();

    node.await_output("job", "hunter2");
    wait_until("the workspace to go", || names(node.data_dir().join("fetch")).is_empty());
}

#[test]
fn a_repository_is_cloned_over_ssh_with_the_jobs_key_and_only_from_a_known_host() {
    let node = need!(Node::new());
    let (sshd, home) = (need!(installed("TASKWARD_SSHD")), node.path("home"));
    need!(program("ssh"));
    std::fs::create_dir_all(home.join(".ssh")).expect("create a directory");
    let shell = |program: &[&str], script: &str| {
        let mut command = node.outsider(program[0].as_ref());
        node.spawn(
            command
                .args(&program[1..])
                .args(["-ec", script])
                .current_dir(&home)
                .env("HOME", &home)
                .env("SSHD", &sshd),
        )
    };
    let prepare = "ssh-keygen -qN '' -t ed25519 -f host; ssh-keygen -qN '' -t ed25519 -f job
        git init -q repo; cd repo; echo hi >file; git add .; git -c user.name=a -c user.email=a@example.com commit -qm one
        cd ..; printf 'root:x:0:0::/:/bin/sh\nsshd:x:1:1::/:/bin/false\n' >passwd; sed 's/$/\r/' job | base64 -w0";
    let key = shell(&["sh"], prepare).finish().success();
    // The server gets an account and a directory that the machine need not have.
    let _server = shell(
        &["unshare", "--mount", "sh"],
        "mount -t tmpfs run /run; mkdir /run/sshd; mount --bind passwd /etc/passwd
         exec $SSHD -D -e -f /dev/null -h $PWD/host -o ListenAddress=127.0.0.1:2222 -o StrictModes=no -o AuthorizedKeysFile=$PWD/job.pub",
    );
    wait_until("the server", || TcpStream::connect("127.0.0.1:2222").is_ok());
    node.spawn_agent(node.command(&["agent"]).env("HOME", &home));
    node.await_agent();

    let source = format!("git::ssh://root@127.0.0.1:2222{}/repo", home.display());
    let job = |name, options: &str| {
        Job::batch(name, Task::shell("cat local/file").with(&artifact(&source, options)))
    };
    let with_key = format!("options {{ sshkey = {key:?} }}");
    node.submit(job("stranger", &with_key));
    assert_mentions!(
        node.await_event("stranger", "Driver Failure").display_message,
        "Host key verification failed"
    );

    shell(&["sh"], "echo \"[127.0.0.1]:2222 $(cat host.pub)\" >.ssh/known_hosts").finish().success();
    assert_eq!(node.output_of(job("known", &with_key)), "hi\n");
    node.submit(job("keyless", ""));
    assert_mentions!(node.await_event("keyless", "Driver Failure").display_message, "Permission denied");
}
