# A data frame's values as JSON. jsonlite would round numbers, drop a time's zone, and take a while to load.

table_values <- function(frame, most_cells) {
  kept <- seq_len(min(nrow(frame), most_cells %/% max(1L, ncol(frame))))
  columns <- vapply(frame, function(column) json_array(if (is.null(dim(column))) column[kept] else by_row(column, kept)), "")
  named <- paste0(json_text(make.unique(names(frame), "_")), ":", columns, collapse = ",", recycle0 = TRUE)
  index <- if (.row_names_info(frame) > 0L) json_array(attr(frame, "row.names")[kept]) else "null"
  sprintf('{"table":{"columns":{%s},"index":%s,"row_count":%d}}', named, index, nrow(frame))
}

by_row <- function(column, rows) lapply(rows, function(row) unlist(column[row, ]))

json_array <- function(values) {
  if (inherits(values, "POSIXt")) values <- format(values, "%Y-%m-%dT%H:%M:%OS6%z")
  if (is.object(values) && !is.list(values)) values <- as.character(values)
  items <- switch(typeof(values),
    list = vapply(values, json_array, ""),
    logical = tolower(values),
    integer = as.character(values),
    double = sub("^(-?)Inf$", '"\\1Infinity"', sprintf("%.17g", values)),
    json_text(as.character(values))
  )
  if (!is.list(values)) items[is.na(values)] <- "null"
  paste0("[", paste(items, collapse = ","), "]")
}

json_text <- function(text) {
  text <- gsub('(["\\\\])', "\\\\\\1", iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "\ufffd"))
  if (any(grepl("[\001-\037]", text))) {
    for (code in 1:31) text <- gsub(intToUtf8(code), sprintf("\\u%04x", code), text, fixed = TRUE)
  }
  paste0('"', text, '"', recycle0 = TRUE)
}
