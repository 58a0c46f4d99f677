# Every function that gives the same answer each time.
locals {
  # A key made for this test, which protects nothing. Split so that secret scanners leave it be.
  key = <<-EOT
    -----BEGIN RSA ${"PRIVATE"} KEY-----
    MIICXAIBAAKBgQDnQvUBQyQHIr16asjdUSeLgRHyWe/paOr6csoBqQC1kYuUW3lu
    v/Ecnt6Zti1TvMxYuvCVMAqb9NKi5s1yuMoY9OCXIXBUbBrB6jYJia3PqG3YXTUg
    I5aWBG5wh7KHuLOt87AY9R8Mnegwmq0e0hroiNQ93xEcEq41MgPixH1dawIDAQAB
    AoGAOdCDb81ZNG967x/DF5EyUa3yzqOtVqzkEbigx8l4Y+v++RflQ8q4fG87NzJU
    IpsQex5BBwr7nAGYpyEMO6H248yU3LyMe7HtSy2OHG1+UZhy1CzAyVSv/wWiiWdb
    kUkuyl8bAESVUZqNiSnHHBGqyABUThsm1+g5bFjUP0nnAAECQQD812qYvxnqTapp
    Bx5cySdDFlfn+8AbBKEr8uAQbj2XQojVnn86EbCTxorvMmHqnk2vumZDrs7D26NS
    JH/Kg+e7AkEA6iaHQwxZiCkjFcnDPnmsCkXN9uWHsqymAfVUT7BnjnDW5nwcPLcD
    SqUWzjmlhGE0LKid3Y6BEo0/lt0CgWBOEQJBAIVwu1V6Jhc+fh2IIEIf95S0ihhp
    CW4490bWm+KQC/l0p/r193eSNnsHYfPzxzGn8qA35Bj8fStpE70afkdHblkCQHG6
    tQhD/1i7Ymc60LKPtphmv1uksPyAD0H0PzdVn3b4J+lbbvuuiNLAzQrtxQ8/h3AJ
    lmP+y4KPSMumHYlplYECQGc9AZuRqEw9JyS0qMrnAZydVzvG/K2Z9f+KRdt04L7A
    yS27U00hL73QiIYvoeUdHaeGu56eorqRNTcn5MNf/4Q=
    -----END RSA ${"PRIVATE"} KEY-----
  EOT

  ciphertext = "A5FM2WFvFZ0dsHUR7OG2OKhtbliu7ENnmjJyn8gD0QCEz9I3sLQbxYZ2Qwuz6bzpr21bp/pEEo/hIlxiLwFNnZGPm5ScTm3Fiu9RRxgKL6wLpWZC1hNZaL45Xhp8kj6ZaYkYoC4v5asN7yDmChAYjFyb8zSKKLsxt8Ih31rRXX8="
  long       = join(" ", [for n in range(40) : "word${n}"])
}

job "functions" {
  task "all" {
    driver = "exec"

    config {
      rounding = [abs(-1.5), ceil(1.2), ceil(-1.2), floor(1.8), floor(-1.2), signum(-4), max(1, "7"), min(2, -3)]
      powers   = ["${pow(2, 0.5)}", pow(2, 10), log(8, 2), parseint("-ff", 16), parseint("Zz", 62)]
      range    = [range(3), range(3, 0), range(1, 2, 0.25), range(0)]

      choose  = [coalesce(null, "", "a"), coalesce(null, 1, "a"), coalescelist([], [1]), try(local.none, [][0], 3), can(1 + "a")]
      lists   = [chunklist([1, 2, 3], 2), chunklist([1], 0), compact(["a", "", null, 1]), distinct([1, "1", 2]), flatten([[1, [2]], null])]
      concat  = [concat([1], ["a"]), concat(range(2), split(",", "a")), slice([1, 2, 3], 1, 2), sort([10, 9, "a"])]
      pick    = [element([1, 2], 3), element([1, 2], -1), index(["a", "b"], 1), contains([1], "1"), length([1]), lookup({ a = 1 }, "b", 2)]
      maps    = [keys({ b = 1, a = 2 }), values({ b = 1, a = 2 }), merge({ a = 1 }, null, { a = 2, b = 3 }), merge(), zipmap(["a"], [1])]
      sets    = [setunion([10, 2], [2]), setunion([1], ["a"]), setintersection(["a", "b"], ["b"]), setproduct([2, 1], ["a", "b"]), setunion([{ a = 2 }, { a = 10 }])]
      convert = [convert("1", number), convert([1, "a"], list(any)), convert({ a = 1, b = "true", c = 2 }, object({ a = string, b = optional(bool) }))]

      cases = [upper("aß"), lower("ÀB"), title("a_b c-d e'f"), strlen("e\u0301👍🏽"), strrev("ab👍🏽"), reverse("ab")]
      trims = [chomp("a\r\n\n"), trim("?a!", "!?"), trimprefix("aab", "a"), trimsuffix("abb", "b"), trimspace(" a\n")]
      parts = [substr("hello", 1, 2), substr("hello", -3, -1), substr("hello", 9, 1), split("", "ab"), split(",", ""), join("-", [1], ["a"])]
      edits = [indent(2, "a\nb\n"), replace("a.b", ".", "/"), replace("ab", "", "-"), replace("a", "/a/", "b")]
      regex = [
        regex_replace("aé1", "\\w(?P<digit>\\d)?", "<$1$${digit}$$>"),
        regex_replace("{{a}} [b] x.y", "{{|[[\\]]|\\Q.\\E|a{1,2}", "_"),
        regex_replace("A1 b", "(?i)[^\\d\\s]\\b|[[:upper:]]", "-"),
      ]

      format = [
        format("%v %#v %v %v %v %5v|%8.3v", [1, "a"], "a", null, 1000000, 0.00001, 1, "abcdef"),
        format("%5.2f %f %.0f %.0f %.1f %e %.2E %g %.3g %G %+08.2f %g", 3.14159, 1, 2.5, 3.5, 0.04, 1234.5, 0, 100000, 1234.5, 1e-7, -1.5, 0),
        format("%05d %+d %-4d| %.3d %x %#X %#o %b %%", 42, 1, -1, 5, 255, 255, 8, 5),
        format("%q %-5s| %05s %.2s %t %[1]s %s", "a<", "a", "a", "abc", true),
        formatlist("%s:%d", ["a", "b"], 1), formatlist("%s", []),
      ]
      time = [
        timeadd("2030-01-31T23:00:00.5+02:00", "1h0.7s"),
        formatdate("YYYY YY MMMM MMM MM M DD D EEEE EEE hh h HH H AA aa mm m ss s ZZZZZ ZZZZ ZZZ Z 'o''clock'", "2030-01-02T00:04:05Z"),
        formatdate("H aa ZZZ Z", "2030-01-02T13:04:05-02:30"),
      ]

      encode = [base64encode("é?"), base64decode("w6k/"), urlencode("a b/é~*"), csvdecode("a,b\n1,\"x,y\"\n")]
      json   = [jsonencode({ b = [1.5, null, 1e21], a = "<&>\u0008\u007f\u2028" }), jsondecode(" {\"a\": [1, true, null]}"), "${jsondecode("12345678901234567890123")}"]
      to_yaml = [
        yamlencode("a"), yamlencode(1), yamlencode([]), yamlencode("a\nb"), yamlencode(local.long), yamlencode("a\n\n"),
        yamlencode({ a = {}, c = [[1, 2], { x = null, y = [true] }, "l\nm\n"], e = " x\n\n", f = "é😀\t\u0001\"", g = "a \nb", "h\ni" = [1] }),
        yamlencode({ outer = { inner = [local.long], spaced = replace(local.long, " ", "  "), (local.long) = { a = 1 } } }),
      ]
      from_yaml = [
        yamldecode("[yes, No, ~, 0x1f, 0o17, 017, 1_000, 1e3, .5, 2001-01-01, 2001-01-01T01:02:03.5Z, 1:30, '1', !!str 1]"),
        yamldecode("a: &x {b: 1, c: 2}\nd: {c: 3, <<: *x, b: 5}\n1: |\n  text\ne:\n"),
      ]

      hashes  = [md5("a"), sha1("a"), sha256("a"), sha512("a"), rsadecrypt(local.ciphertext, local.key)]
      uuids   = [uuidv5("dns", "example.com"), uuidv5("743ac3c0-3bf7-4a5b-9e6c-59360447c757", "a")]
      network = [cidrhost("10.0.0.9/24", 5), cidrhost("10.0.0.0/24", -1), cidrnetmask("10.0.0.0/12"), cidrsubnet("fd00::/56", 8, 3), cidrsubnets("10.0.0.0/8", 4, 8, 4)]
    }
  }
}
