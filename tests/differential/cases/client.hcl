client {
  node_class = "class"

  meta {
    rack     = "r1"
    "a.b"    = "dotted"
    with-dash = "dashed"
  }

  # Nomad confines its downloads to paths that a test's programs are not in.
  artifact {
    disable_filesystem_isolation = true
  }
}

plugin "docker" {
  config {
    infra_image = "test/pause:1"

    gc {
      image = false
    }
  }
}
