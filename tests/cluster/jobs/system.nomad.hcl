job "system" {
  type = "system"

  group "plugin" {
    task "main" {
      driver = "docker"
      config { image = "example" }
      csi_plugin {
        id   = "example"
        type = "node"
      }
      resources {
        device "gpu" {}
      }
    }
  }
}
