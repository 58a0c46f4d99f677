use crate::{assert_mentions, holding, parse};

#[track_caller]
fn assert_refused(text: &str, line: usize, fix: &str) {
    let error = parse(text).map(|parsed| parsed.job).unwrap_err().to_string();
    assert!(error.starts_with("error: "), "{error}");
    assert_mentions(&error, &[&format!("job.hcl:{line}:"), fix]);
}

#[test]
fn a_mistake_in_a_task_shows_its_line_and_a_fix() {
    for (mistake, fix) in [
        ("drivr = \"exec\"", "did you mean `driver`?"),
        ("resourses {}", "did you mean `resources`?"),
        ("count = 1", "belongs in `device` or `group` or `region`"),
        ("config = {}", "write `config { ... }`"),
        ("resources { cpu = 1, memory = 2 }", "start a new line after its `{`"),
        ("driver {}", "write `driver = ...`"),
        ("action {}", "write `action \"name\" {`"),
        ("action \"a\" {}", "add `command = "),
        ("kill_timeout = 5s", "put it in quotes: \"5s\""),
        ("kill_timeout = \"5\"", "lacks a unit"),
        ("driver = 'exec'", "double quotes"),
        ("driver = \"exec", "add the closing"),
        ("driver = \"exec\",", "remove the comma"),
        ("driver = \"${A:-b}\"", "write `$${`"),
        ("driver = \"\\d\"", "for a backslash"),
        ("driver = <<EOT", "end it with `EOT`"),
        ("driver = \"%{ if true }\"", "%{ endif }"),
        ("env { a.b = 1 }", "write a map"),
        ("service { tags = \"a\" }", "put it in `[` and `]`"),
        ("service { tags = [\"a\" \"b\"] }", "put a comma"),
        ("resources { cpu = 1.5 }", "a whole number"),
        ("affinity { weight = 200 }", "from -128 to 127"),
        ("dynamic \"service\" { for_each = [] }", "one `content` block"),
    ] {
        assert_refused(&format!("job \"j\" {{\ntask \"t\" {{\n{mistake}\n}}\n}}\n"), 3, fix);
    }
}

#[test]
fn a_mistake_in_an_expression_shows_its_line_and_a_fix() {
    for (mistake, fix) in [
        ("uper(\"a\")", "did you mean `upper`?"),
        ("upper()", "takes 1 argument, not 0"),
        ("var.a", "declare it in a `variable` block"),
        ("{ name = 1 }.nmae", "did you mean `name`?"),
        ("\"a\" + \"b\"", "join strings with"),
        ("\"a${[]}\"", "`join` or `jsonencode`"),
        ("{ for x in [1, 1] : x => x }", "put `...` after the value"),
        ("file(\"none\")", "working directory"),
        ("file(\".\")", "not a regular file"),
        ("1 / 0", "division by zero"),
    ] {
        assert_refused(&holding(mistake), 4, fix);
    }
}

#[test]
fn a_mistake_in_the_outline_shows_its_line_and_a_fix() {
    assert_refused("\njob \"j\" {\n", 2, "add `}`");
    assert_refused("job \"j\" {}\n}", 2, "remove this `}`");
    assert_refused("job \"j\" {}\njob \"k\" {}", 2, "a file of its own");
    assert_refused("job \"j\" {\nupdate {}\nupdate {}\n}", 3, "merge the two");
    assert_refused("job \"j\" {\ntype = 1\ntype = 2\n}", 3, "set twice");
    assert_refused("local {}\njob \"j\" {}", 1, "did you mean `locals`?");
    assert_refused("locals {\na = local.b\nb = try(local.a, 1)\n}\njob \"j\" {}", 3, "a -> b -> a");
    assert_mentions(&parse("").unwrap_err().to_string(), &["no `job` block", "job.hcl"]);
}

#[test]
fn lines_may_end_in_cr_and_a_comment_before_json_is_named() {
    assert_refused("# a comment\rjob \"a\" {\r  typ = \"batch\"\r}\r", 3, "did you mean `type`?");
    assert_refused("// a comment\n{\"Job\": {}}", 1, "JSON has no comments");
}
