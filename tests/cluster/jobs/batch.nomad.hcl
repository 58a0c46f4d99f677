job "batch" {
  type = "batch"
  periodic { crons = ["0 0 1 1 *"] }
  parameterized { payload = "required" }
  reschedule { attempts = 4 }

  group "work" {
    scaling {
      min = 2
      max = 4
      policy { cooldown = 3 }
    }

    task "main" {
      driver = "exec"
      config { command = "true" }
      logs { max_files = 2 }
    }
  }
}
