# Functions whose answer depends on the working directory, the user, or chance.
job "files" {
  task "all" {
    driver = "exec"

    config {
      read   = [file("files/a.txt"), filebase64("./files/a.txt"), fileexists("files/a.txt"), fileexists("files/none")]
      sets   = [fileset("files", "*.txt"), fileset(".", "files/**/*.{txt,md}"), fileset("files", "sub/?.txt"), fileset("none", "*")]
      paths  = [abspath("a/../b"), abspath("/a//b/"), pathexpand("~/a"), pathexpand("a")]
      parts  = [basename("a/b/"), basename(""), basename("/"), dirname("a"), dirname("/a/b/"), dirname("/a")]
      random = [uuidv4(), bcrypt("a", 4)]
    }
  }
}
