// Variables, locals, expressions, templates and dynamic blocks.
variables {
  zone = "north"
}

variable "ports" {
  type    = map(object({ number = number, public = bool }))
  default = { web = { number = "80", public = "true", dropped = 1 }, admin = { number = 0, public = false } }
}

variable "names" {
  description = "A set is sorted."
  type        = set(string)
  default     = ["b", "a", "b", 10]

  validation {
    condition     = length(var.names) > 0
    error_message = "Give at least one name."
  }
}

variable "pair" {
  type    = tuple([string, list(number)])
  default = [1, ["2"]]
}

locals {
  early = "${local.late}-${var.zone}"
  users = [{ name = "a", ids = [1, 2] }, { name = "b", ids = [3] }]
}

locals {
  late = upper("late")
}

job "language" {
  dynamic "group" {
    for_each = var.names
    labels   = ["${group.key}-${group.value}"]

    content {
      network {
        dynamic "port" {
          for_each = var.ports
          iterator = each
          labels   = [each.key]
          content { static = each.value.number }
        }
      }
      dynamic "task" {
        for_each = ["x"]
        labels   = [task.value]
        content {
          driver = "exec"
          config { args = [group.value, task.key] }
        }
      }
      dynamic "meta" {
        for_each = group.value == "a" ? [1] : []
        content { first = true }
      }
    }
  }

  task "expressions" {
    driver = "exec"

    config {
      variables   = [local.early, var["zone"], var.pair, var.ports]
      arithmetic  = [1 + 2 * 3 - 4, 10 - 2 - 3, 12 / 2 / 3, -7 % 3, 7.5 % 2, "1" + "2", - -1, 0.1 + 0.2]
      precision   = "${1 / 3} ${12345678901234567890 + 1} ${1e-3} ${1.50} ${length([1]) / length([1, 2, 3])}"
      logic       = [!true || 1 < 2 && 2 >= 2, 1 == "1", null == null, [1] != [1], 1 <= 1, 2 > 3]
      conditional = [true ? 1 : "a", false ? [][0] : 2, true ? [1] : ["a", "b"], true ? { a = 1 } : { b = "c" }, false ? 1 : false ? 2 : 3]
      splats      = [local.users[*].ids[0], local.users.*.ids[0], local.users.0.ids.1, null[*], "a"[*]]
      loops = [
        [for index, user in local.users : "${index}${user.name}" if index > 0],
        { for name in ["a", "b", "a"] : name => 1... },
        { for key, port in var.ports : key => port.public }, /* a comment */
        max([1, 5]...),
      ]
      keys    = [{ (var.zone) = 1, "${var.zone}2" = 2, 3 : 3, null = 4, a-b = 5 }]
      escapes = "\t\"\\\u00e9\U0001F600 e\u0301 $${a} %%{b} $$${c} $$ 100% $"
      runtime = ["${attr.kernel.name}", "${ node.class }", "${meta["a.b"]}:${NOMAD_PORT_x}", node.unique.id, "{${a}}", "${a} }", upper("${a}")]
      inline  = "%{if var.zone == "north"}N%{else}S%{endif} ${~"tight"~} %{for k, v in [7, 8]}${k}=${v},%{endfor}"

      plain = <<EOT
  kept \n "as is" {{ env "A" }}
  EOT2
  EOT

      indented = <<-EOT
        first
          ${var.zone}

      	
        ${NOMAD_TASK_DIR}/x $${HOME}
        EOT

      stripped = <<-EOT
        list:
        %{~for name in var.names~}
          - ${name}
        %{~endfor~}
        %{if true}
        end
        %{endif}
      EOT

      looped = <<-EOT
        %{for name in var.names~}
        server ${name}
        %{endfor~}
      EOT

      empty = <<EOT
EOT
    }
  }
}
