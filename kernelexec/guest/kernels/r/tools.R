# The host's tools as R functions. python/tools.py describes the protocol.

call_tool <- function(name, arguments) {
  labels <- if (is.null(names(arguments))) character(length(arguments)) else names(arguments)
  named <- stats::setNames(arguments[nzchar(labels)], labels[nzchar(labels)])
  sent <- if (all(nzchar(labels))) named else list(unname(arguments[!nzchar(labels)]), named)
  json <- jsonlite::toJSON(sent, auto_unbox = TRUE, null = "null", na = "null", digits = I(17))
  port <- as.integer(Sys.getenv("KERNELEXEC_TOOL_PORT"))
  connection <- socketConnection("127.0.0.1", port, blocking = TRUE, open = "r+b", timeout = 1e6)
  on.exit(close(connection))
  writeLines(paste(name, json), connection, useBytes = TRUE)
  answer <- readLines(connection, 1L, encoding = "UTF-8")
  if (!startsWith(answer, "ok ")) stop(substring(answer, 7L), call. = FALSE)
  jsonlite::parse_json(substring(answer, 4L, nchar(answer)), simplifyVector = TRUE)
}

add_tool <- function(name) {
  # On the search path instead of among the globals, so that rm(list = ls()) leaves them.
  if (!"tools:host" %in% search()) attach(NULL, name = "tools:host")
  assign(name, function(...) call_tool(name, list(...)), as.environment("tools:host"))
}
