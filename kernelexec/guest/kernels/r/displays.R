# Rich forms of values, and what IRdisplay, View() and htmlwidgets show.

rich_forms <- function(value) {
  small <- is.data.frame(value) || is.atomic(value) || utils::object.size(value) < 1e5
  types <- if (small) setdiff(getOption("jupyter.display_mimetypes"), "text/plain")
  forms <- lapply(repr::mime2repr[types], function(represent) {
    tryCatch(suppressWarnings(represent(value)), error = function(e) NULL)
  })
  forms <- Filter(function(form) is.character(form) && length(form) == 1L && validUTF8(form), forms)
  if (is.data.frame(value) && isTRUE(cell$table_cells > 0L)) {
    forms[[values_form]] <- tryCatch(table_values(value, cell$table_cells), error = function(e) '{"is_left_out":true}')
  }
  vapply(forms, enc2utf8, "")
}

to_json <- function(content) {
  as.character(jsonlite::toJSON(content, auto_unbox = TRUE, force = TRUE, digits = NA))
}

send <- function(kind, content) {
  publish(kind, to_json(content))
  invisible()
}

encode_binary <- function(data) lapply(data, function(form) if (is.raw(form)) jsonlite::base64_enc(form) else form)

display_bundle <- function(data, metadata = NULL) {
  if (!length(metadata)) metadata <- stats::setNames(list(), character())
  send("display_data", list(data = encode_binary(data), metadata = metadata))
}

view <- function(x, title) {
  table <- if (is.data.frame(x)) x else as.data.frame(x)
  text <- paste(utils::capture.output(print(table)), collapse = "\n")
  display_bundle(c(list("text/plain" = text), unseen(rich_forms(table))))
}

print_widget <- function(x, ...) {
  display_bundle(list("text/plain" = "<htmlwidget>", "text/html" = repr::repr_html(x)))
  invisible(x)
}

options(
  jupyter.in_kernel = TRUE,
  jupyter.rich_display = TRUE,
  jupyter.display_mimetypes = c("text/plain", "text/html", "text/markdown", "text/latex"),
  jupyter.base_display_func = display_bundle,
  jupyter.clear_output_func = function(wait = TRUE) send("clear_output", list(wait = wait)),
  pillar.width = Inf
)
