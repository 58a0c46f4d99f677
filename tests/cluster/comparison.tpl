{{ key "app/name" }} {{ keyOrDefault "app/none" "other" }} {{ keyExists "app/none" }} {{ env "NOMAD_TASK_NAME" }} {{ env "node.datacenter" }} [{{ env "NONE" }}] {{ envOrDefault "NONE" "d" }}
{{ range ls "app" }}{{ .Key }}={{ .Value }};{{ end }} {{ range tree "app/" }}{{ .Path }} {{ .Key }};{{ end }} {{ tree "app" | explode | toJSON }}
{{ range service "db" }}{{ .ID }} {{ .Name }} {{ .Node }} {{ .Address }}:{{ .Port }} {{ .Tags }} {{ .Status }} {{ .ServiceMeta.zone }} {{ .Tags | contains "b" }};{{ end }}
{{ len (service "b.db") }} {{ len (service "db|any") }} {{ len (service "db" "critical") }} {{ range service "none" }}x{{ else }}none{{ end }}
{{ range $tag, $all := service "db" | byTag }}{{ $tag }}:{{ len $all }} {{ end }}{{ range services }}{{ if eq .Name "db" }}{{ .Tags | join "," }}{{ end }}{{ end }}
{{ with nomadVar "nomad/jobs/render" }}{{ .user }} {{ .user.Value | toUpper }} {{ .word | toJSON }} {{ .Keys }} {{ range .Tuples }}{{ .K }}={{ .V }};{{ end }} {{ range $k, $v := . }}{{ $k }}={{ $v }};{{ end }}{{ end }}
{{ nomadVarExists "nomad/jobs" }} {{ range nomadVarList "nomad" }}{{ .Path }}{{ end }}
{{ range nomadService "native" }}{{ .Name }} {{ .Address }}:{{ .Port }} {{ .Tags }} {{ .Datacenter }} {{ .JobID }}{{ end }} {{ range nomadServices }}{{ .Name }}{{ .Tags }}{{ end }}
{{ with secret "secret/data/app" }}{{ .Data.data.word }} {{ .Data.metadata.version }} {{ .Data.data | toJSON }}{{ end }} {{ with secret "secret/app" }}{{ .Data.data.word }}{{ end }}
{{ 7 | add 2 }} {{ 7 | subtract 2 }} {{ 7 | multiply 2 }} {{ 7 | divide 2 }} {{ 7 | modulo 2 }} {{ 7.0 | divide 2 }} {{ minimum 2 5 }} {{ maximum 2 5 }} {{ range loop 2 5 }}{{ . }}{{ end }}
{{ "12" | parseInt | add 1 }} {{ "" | parseInt }} {{ "1.5" | parseFloat }} {{ "T" | parseBool }} {{ "3" | parseUint }}
{{ printf "%05d %-4s|%q %x %.2f %v" 42 "a" "b\n" 255 3.14159 true }} {{ print 1 2 "a" }} {{ index (split "," "a,b") 1 }} {{ split "," "" | len }} {{ slice "abcdef" 1 3 }}
{{ "a.b" | replaceAll "." "-" }} {{ " a " | trimSpace }} {{ "ab cd_e-f" | toTitle }} {{ "AB" | toLower }} {{ "xax" | trim "x" }} {{ "abc" | trimPrefix "a" | trimSuffix "c" }}
{{ "foo.bar" | regexReplaceAll "foo\\.([a-z]+)" "$1" }} {{ "abc" | regexMatch "^a" }} {{ "a\n\nb" | indent 2 }} {{ "a=1,b=2" | splitToMap "," "=" }}
{{ "hi?>" | base64Encode }} {{ "hi?>" | base64URLEncode }} {{ "aGk=" | base64Decode }} {{ "a" | sha256Hex }} {{ "a b&" | urlquery }} {{ "<a>" | html }}
{{ with key "app/json" | parseJSON }}{{ .a }} {{ .list }} {{ .none }} {{ index .list 1 }} {{ toJSON . }} {{ toUnescapedJSON . }} {{ toJSONPretty . }}{{ end }}
{{ define "greet" }}hello {{ . }}{{ end }}{{ template "greet" "a" }} {{ executeTemplate "greet" "b" | toUpper }}
{{- /* trimmed */ -}}
{{ if and (ne 1 2) (not (eq "a" "b" "c")) }} yes{{ else if true }}no{{ end }} {{ or "" "b" }} {{ in (split "," "a,b") "a" }} {{ containsAll (parseJSON `["a", "c"]`) (split "," "a,b") }} {{ containsAny (parseJSON `["a", "c"]`) (split "," "a,b") }}
