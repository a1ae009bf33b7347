# A data frame's values as JSON. jsonlite would round numbers, drop a time's zone, and take a while to load.

table_values <- function(frame, most_cells) {
  kept <- seq_len(min(nrow(frame), most_cells %/% max(1L, ncol(frame))))
  columns <- json_object(vapply(frame, function(column) json_array(json_items(column, kept)), ""))
  index <- if (.row_names_info(frame) > 0L) json_array(json_items(attr(frame, "row.names"), kept)) else "null"
  sprintf('{"table":{"columns":%s,"index":%s,"row_count":%d}}', columns, index, nrow(frame))
}

json_array <- function(items) paste0("[", paste(items, collapse = ","), "]")

json_object <- function(items) {
  names <- json_text(make.unique(as.character(names(items)), "_"))
  paste0("{", paste0(names, ":", items, collapse = ",", recycle0 = TRUE), "}")
}

# Each of these rows as JSON. A column may be a matrix, a list or a data frame.
json_items <- function(column, rows = seq_len(NROW(column))) {
  if (is.data.frame(column)) return(vapply(rows, function(row) json_object(vapply(column, json_items, "", row)), ""))
  if (length(dim(column)) == 2L) return(vapply(rows, function(row) json_array(json_items(column[row, ])), ""))
  values <- without_class(column[rows])
  if (is.list(values)) return(vapply(values, json_entry, ""))
  items <- switch(typeof(values),
    logical = tolower(values),
    integer = as.character(values),
    double = sub("^(-?)Inf$", '"\\1Infinity"', sprintf("%.17g", values)),
    json_text(as.character(values))
  )
  items[is.na(values)] <- "null"
  as.vector(items)
}

json_entry <- function(entry) {
  if (is.null(entry)) return("null")
  items <- json_items(entry)
  if (is.null(names(entry)) || is.data.frame(entry)) json_array(items) else json_object(stats::setNames(items, names(entry)))
}

# Some classes only decorate their values. Those of the others mean something only as text.
without_class <- function(values) {
  # format() cuts a second's digits off, so half of the last one is added.
  if (inherits(values, "POSIXt")) return(format(values + 5e-7, "%Y-%m-%dT%H:%M:%OS6%z"))
  if (identical(class(values), "difftime")) return(ifelse(is.na(values), NA, paste(unclass(values), units(values))))
  decorations <- c("AsIs", "table", "ts", "labelled", "haven_labelled", "haven_labelled_spss", "vctrs_vctr", typeof(values))
  if (is.list(values) || all(oldClass(values) %in% decorations)) unclass(values) else as.character(values)
}

json_text <- function(text) {
  text <- gsub('(["\\\\])', "\\\\\\1", iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "\ufffd"))
  if (any(grepl("[\001-\037]", text))) {
    for (code in 1:31) text <- gsub(intToUtf8(code), sprintf("\\u%04x", code), text, fixed = TRUE)
  }
  paste0('"', text, '"', recycle0 = TRUE)
}
