//! The `java` and `qemu` drivers, with a real JVM and a real QEMU.

use std::os::unix::fs::PermissionsExt;

use taskward_tests::{Driver, Job, Node, Task, assert_mentions, need, program, write};

const JAVA: &str = r#"public class Main { public static void main(String[] args) {
    System.out.println(System.getProperty("greeting") + " " + args[0] + " " + System.getProperty("user.name"));
    System.exit(42);
} }"#;

/// A boot sector that prints `@` on the serial port, waits for the power button, and turns the machine off.
#[rustfmt::skip]
const GUEST: &[u8] = &[
    0xba, 0x02, 0x06, 0xb8, 0x00, 0x01, 0xef, // Enable the button's ACPI event.
    0xba, 0xf8, 0x03, 0xb0, b'@', 0xee,       // Print.
    0xfb, 0xf4, 0xba, 0x00, 0x06, 0xed,       // Wait for a tick, and read the events.
    0xf6, 0xc4, 0x01, 0x74, 0xf5,             // Go back unless the button is among them.
    0xba, 0x04, 0x06, 0xb8, 0x00, 0x20, 0xef, // Enter the state that is off.
    0xf4,
];

#[test]
fn a_jvm_runs_a_jar_or_a_class_with_its_exact_exit() {
    let (node, java) = (need!(Node::start("")), need!(program("java")));
    write(node.path("shared/Main.java"), JAVA);
    for tool in [
        "jdk.compiler/com.sun.tools.javac.Main Main.java",
        "jdk.jartool/sun.tools.jar.Main cfe app.jar Main Main.class",
    ] {
        node.spawn(node.outsider(&java).current_dir(node.path("shared")).arg("-m").args(tool.split(' ')))
            .finish()
            .success();
    }
    assert!(!node.data_dir().join("records/versions-v1").exists(), "a JVM was started with no job for it");
    let jar = node.path("shared/app.jar");

    for (name, what) in
        [("jar", format!("jar_path = {jar:?}")), ("class", format!("class = \"Main\"\nclass_path = {jar:?}"))]
    {
        let task = Task::of(
            "java",
            &format!("{what}\njvm_options = [\"-Dgreeting=hello\"]\nargs = [\"${{NOMAD_JOB_ID}}\"]"),
        );
        let recent = "constraint {\nattribute = \"${attr.driver.java.version}\"\noperator = \"version\"\nvalue = \">= 9\"\n}";
        node.submit(Job::batch(name, task.on(Driver::Named("java"), &node)).with(recent));

        assert_eq!(node.await_status(name, "failed").main().exit(), (42, 0));
        node.await_output(name, &format!("hello {name} nobody\n"));
    }
    assert_mentions!(node.refusal(Job::batch("none", Task::of("java", ""))), "`jar_path` or a `class`");
}

#[test]
fn a_guest_boots_has_its_port_and_shuts_down_through_the_monitor_even_under_a_new_agent() {
    need!(program("qemu-system-x86_64"));
    let node = need!(Node::new());
    let image = node.path("shared/a,b.img");
    std::fs::write(&image, [GUEST, &vec![0; 510 - GUEST.len()], &[0x55, 0xaa]].concat()).unwrap();
    std::fs::set_permissions(&image, PermissionsExt::from_mode(0o666)).unwrap();
    node.configure(&format!(
        "plugin \"qemu\" {{ config {{\nimage_paths = [{:?}]\nargs_allowlist = [\"-no-reboot\"]\n}} }}",
        node.path("shared")
    ));
    node.start_agent();
    let guest = |config: &str| {
        Job::service("guest", Task::of("qemu", config).with("kill_timeout = \"20s\"")).ports(&[2222])
    };
    assert_mentions!(node.refusal(guest("image_path = \"/etc/passwd\"")), "`image_paths`");
    assert_mentions!(
        node.refusal(guest("image_path = \"local/a\"\nargs = [\"-hda\", \"b\"]")),
        "\"-hda\"",
        "`args_allowlist`"
    );
    assert_mentions!(
        node.refusal(guest("image_path = \"local/a\"\nport_map { ssh = 22 }")),
        "no port labelled \"ssh\""
    );

    node.submit(guest(&format!("image_path = {image:?}\ngraceful_shutdown = true\nguest_agent = true\nargs = [\"-no-reboot\"]\nport_map {{ p2222 = 22 }}")));
    taskward_tests::wait_until("the guest to boot", || node.cli(&["logs", "guest"]).stdout.contains('@'));
    std::net::TcpStream::connect("127.0.0.1:2222").unwrap();
    node.kill_both();
    node.start_agent();
    node.cli(&["stop", "guest"]).success();

    let end = node.await_end("guest");
    assert_eq!((end.exit_code, end.signal, end.detail("cause")), (0, 0, "stopped"));
    // QEMU also exits with 0 for a signal, and then says so.
    assert!(!node.cli(&["logs", "guest", "--stderr"]).success().contains("signal"));
}
