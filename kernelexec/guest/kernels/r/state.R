# R's state in a snapshot: a list of items, each a setting or a variable. state.py takes them through the steps.
#
# A value is held in a list of one, and never on its own, so that a promise is not forced.

saving <- new.env()
locale_categories <- c("LC_COLLATE", "LC_CTYPE", "LC_MONETARY", "LC_TIME", "LC_MESSAGES")

item <- function(kind, name, held, is_locked = FALSE) list(kind = kind, name = name, held = held, is_locked = is_locked)

open_connections <- function() lapply(setdiff(getAllConnections(), 0:2), getConnection)

flush_connections <- function() {
  for (connection in open_connections()) try(if (isOpen(connection, "w")) flush(connection), silent = TRUE)
}

variable_names <- function() ls(globalenv())

variable_item <- function(name) {
  home <- globalenv()
  is_locked <- bindingIsLocked(name, home)
  if (bindingIsActive(name, home)) return(item("active", name, list(activeBindingFunction(name, home)), is_locked))
  item("variable", name, unname(.Internal(getVarsFromFrame(name, home, FALSE))), is_locked)
}

search_item <- function(place) {
  if (startsWith(place, "package:") && isNamespaceLoaded(substring(place, 9L))) return(item("package", place, list(NULL)))
  item("attached", place, list(as.list(as.environment(place), all.names = TRUE)))
}

changed_options <- function() {
  now <- options()
  names <- union(names(now), names(saving$options_at_start))
  is_changed <- function(name) !identical(now[[name]], saving$options_at_start[[name]]) && !is.environment(now[[name]])
  lapply(Filter(is_changed, names), function(name) item("option", name, list(now[[name]])))
}

# In the order in which they are restored. Returns their names.
list_items <- function() {
  places <- rev(setdiff(search(), c(".GlobalEnv", "Autoloads", "package:base", "tools:host")))
  has_theme <- isNamespaceLoaded("ggplot2") && !identical(ggplot2::theme_get(), ggplot2::theme_grey(), ignore.environment = TRUE)
  saving$items <- c(
    list(item("libraries", ".libPaths()", list(.libPaths()))),
    list(item("locale", "the locale", list(vapply(locale_categories, Sys.getlocale, "")))),
    list(item("namespaces", "the loaded namespaces", list(loadedNamespaces()))),
    lapply(places, search_item),
    changed_options(),
    list(item("palette", "palette()", list(grDevices::palette()))),
    if (has_theme) list(item("theme", "ggplot2's theme", list(ggplot2::theme_get()))),
    lapply(ls(globalenv(), all.names = TRUE), variable_item)
  )
  saving$first_holders <- utils::hashtab("address")
  saving$first_names <- utils::hashtab("address")
  vapply(saving$items, function(one) if (one$kind == "option") sprintf("options(%s)", one$name) else one$name, "")
}

# What else would be expected to last, and does not.
unsaved_things <- function() {
  devices <- setdiff(grDevices::dev.list(), own_devices())
  c(sprintf("the graphics device %d", devices), if (sink.number()) "sink()", character())
}

points_to_null <- function(pointer) format(pointer) == format(.Internal(address(NULL)))

# Pointers that lead nowhere, that their packages make again when they find them null, or that hold only diagnostics.
is_harmless <- function(pointer, held, environments) {
  if (format(pointer) %in% c("<pointer: (nil)>", format(methods:::.newExternalptr()))) return(TRUE)
  in_list <- function(value) identical(attr(value, "problems"), pointer) || (is.list(value) && any(vapply(unclass(value), in_list, TRUE)))
  in_environment <- function(home) {
    is_lme4s <- identical(attr(class(get0(".self", home, inherits = FALSE)), "package"), "lme4")
    is_lme4s || in_list(.Internal(getVarsFromFrame(Filter(function(name) !bindingIsActive(name, home), names(home)), home, FALSE)))
  }
  in_list(held) || any(vapply(environments, in_environment, TRUE))
}

# Why an item cannot be saved, or else "", and then the earlier items that it must be saved together with.
survey_item <- function(index) {
  one <- saving$items[[index]]
  seen <- utils::hashtab("address")
  environments <- pointers <- list()
  follows_tables_mark <- FALSE
  note <- function(reference) {
    if (!is.null(seen[[reference]])) return(NULL)
    seen[[reference]] <- TRUE
    if (is.environment(reference)) environments[[length(environments) + 1L]] <<- reference
    if (typeof(reference) != "externalptr") return(NULL)
    # A data.table has a pointer to NULL, and within that one a pointer to itself.
    is_tables_mark <- points_to_null(reference)
    if (!is_tables_mark && !follows_tables_mark) pointers[[length(pointers) + 1L]] <<- reference
    follows_tables_mark <<- is_tables_mark
    NULL
  }
  failure <- reason_if_fails(with_file("/dev/null", "wb", function(file) serialize(one$held, file, xdr = FALSE, refhook = note)))
  if (nzchar(failure)) return(failure)
  if (!all(vapply(pointers, is_harmless, TRUE, one$held, environments))) {
    return("it holds a connection, or a pointer to memory outside R")
  }
  partners <- unlist(lapply(environments, first_holder, saving$first_holders, index))
  # Two names for one vector are saved once. It matters for a data.table, which is changed in place.
  if (one$kind == "variable" && vapply(one$held, typeof, "") %in% c("list", "double", "integer", "character")) {
    first <- first_holder(one$held[[1L]], saving$first_names, index)
    if (first != index) saving$items[[index]] <- item("alias", one$name, list(saving$items[[first]]$name), one$is_locked)
    partners <- c(partners, first)
  }
  c("", unique(partners))
}

first_holder <- function(value, holders, index) {
  if (is.null(holders[[value]])) holders[[value]] <- index
  holders[[value]]
}

with_file <- function(path, mode, work) {
  connection <- file(path, mode, raw = TRUE)
  on.exit(close(connection))
  work(connection)
}

reason_if_fails <- function(work) tryCatch({ work; "" }, error = function(error) paste("Error:", conditionMessage(error)))

# `indexes` is text, with spaces between them.
write_items <- function(indexes, path) {
  chosen <- saving$items[scan(text = indexes, quiet = TRUE)]
  reason_if_fails(with_file(path, "wb", function(file) serialize(chosen, file, xdr = FALSE)))
}

restore_items <- function(path, offset) {
  reason_if_fails({
    connection <- file(path, "rb")
    on.exit(close(connection))
    seek(connection, offset)
    # With a package missing, R would only warn, and put something else in its place.
    items <- withCallingHandlers(unserialize(connection), warning = function(warning) stop(conditionMessage(warning)))
    for (one in items) {
      restorers[[one$kind]](one$name, one$held)
      if (one$is_locked) lockBinding(one$name, globalenv())
    }
  })
}

restore_variable <- function(name, held) {
  if (vapply(held, typeof, "") == "list" && inherits(held[[1L]], "data.table")) {
    held[[1L]] <- data.table::setalloccol(held[[1L]]) # Or it could not be given a column in place.
  }
  list2env(stats::setNames(held, name), globalenv())
}

restorers <- list(
  libraries = function(name, held) .libPaths(c(held[[1L]], .libPaths())),
  locale = function(name, held) Map(Sys.setlocale, names(held[[1L]]), held[[1L]]),
  namespaces = function(name, held) lapply(held[[1L]], requireNamespace, quietly = TRUE),
  package = function(name, held) if (!name %in% search()) attachNamespace(substring(name, 9L)),
  attached = function(name, held) (attach)(held[[1L]], name = name, warn.conflicts = FALSE),
  option = function(name, held) options(stats::setNames(held, name)),
  palette = function(name, held) if (!identical(grDevices::palette(), held[[1L]])) grDevices::palette(held[[1L]]),
  theme = function(name, held) ggplot2::theme_set(held[[1L]]),
  variable = restore_variable,
  alias = function(name, held) assign(name, globalenv()[[held[[1L]]]], globalenv()),
  active = function(name, held) makeActiveBinding(name, held[[1L]], globalenv())
)

# S4's classes and methods are variables, which R has to be told of.
finish_restoring <- function() {
  reason_if_fails(if (any(startsWith(names(globalenv()), ".__"))) methods::cacheMetaData(globalenv()))
}
