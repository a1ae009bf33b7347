# The R side of running a cell. Each *_call function returns a call for kernel.py to evaluate at top level.
# They hold functions instead of their names, so that a cell's own definitions cannot get in the way.

cell <- new.env()
printing <- new.env(parent = globalenv())

call_of <- function(...) as.call(list(...))
internal <- function(name, ...) call_of(.Internal, call_of(as.name(name), ...))

# With options(error = ...), Rscript goes on to the next expression.
carries_on <- function() !is.null(getOption("error")) && inherits(cell$condition, "error")

# message(e) and warning(e) signal a caught error again, and R then carries on. rlang's abort() does not.
is_only_signalled <- function(frame) {
  is <- function(back, target) frame > back && identical(sys.function(frame - back), target)
  from_abort <- frame > 2L && identical(environmentName(environment(sys.function(frame - 2L))), "rlang")
  (is(1L, signalCondition) && !from_abort) || is(4L, warning)
}

stop_cell <- function(condition) {
  if (is_only_signalled(sys.nframe())) return()
  cell$condition <- condition
  # A return leads to R's own handling, which prints the error and runs the option.
  if (carries_on()) return()
  cell$calls <- utils::head(sys.calls(), -1L)
  if (isTRUE(cell$is_script) && inherits(condition, "error") && is.expression(cell$expressions)) return()
  invokeRestart("abort")
}

# withCallingHandlers() would put frames under the cell's code.
guarded <- function(...) {
  handlers <- c(cell$handlers, list(error = stop_cell, interrupt = stop_cell))
  call_of(`{`, internal(".addGlobHands", names(handlers), handlers, globalenv(), NULL, TRUE), ...)
}

read_cell <- function(path) {
  cell$condition <- cell$calls <- NULL
  cell$index <- 0L
  cell$expressions <- tryCatch(
    parse(path, keep.source = getOption("keep.source"), encoding = "UTF-8"),
    error = function(e) simpleError(conditionMessage(e))
  )
  if (inherits(cell$expressions, "error")) stop(cell$expressions)
  sources <- attr(suppressWarnings(parse(path, keep.source = TRUE)), "srcref")
  cell$lines <- vapply(sources, `[`, 1L, 1L)
}

parse_call <- function(path) guarded(call_of(read_cell, path))

next_expression_call <- function() {
  cell$index <- cell$index + 1L
  evaluated <- internal("withVisible", cell$expressions[[cell$index]])
  guarded(call_of(`[[<-`, cell, "result", evaluated), call_of(after_expression))
}

after_expression <- function() {
  printing$x <- cell$result$value
  cell$visible <- cell$result$visible
  cell$result <- NULL
  set_last_value(printing$x)
  cell$handlers <- .BaseNamespaceEnv$globalCallingHandlers()
  if (!cell$visible) printing$x <- NULL # A second reference would make R copy it at the next change.
  follow_plots()
}

# data.table looks for exactly this shape of call, to keep quiet after `:=`.
print_call <- function() guarded(call_of(if (isS4(printing$x)) methods::show else print, quote(x)))

is_visible <- function() cell$visible

forms_call <- function() guarded(call_of(function() printing$forms <- unseen(rich_forms(printing$x))))

warnings_call <- function() internal("printDeferredWarnings")

end_cell <- function(last, ok) {
  printing$x <- NULL
  if (last && ok && is.function(get0(".Last", globalenv(), inherits = FALSE))) globalenv()$.Last()
  # A script that failed would have let go of these, and they would swallow the next cell's output.
  if (!ok) for (level in seq_len(sink.number())) sink()
  if (last) close_pages() else end_pages()
  if (last || !ok) for (device in setdiff(grDevices::dev.list(), own_devices())) grDevices::dev.off(device)
  publish("pages", "")
  plots$saved <- list()
}

end_call <- function(last, ok) guarded(call_of(end_cell, last, ok))

lacks_package <- function() {
  installing <- vapply(cell$calls, function(call) identical(call[[1L]], quote(install.packages)), TRUE)
  inherits(cell$condition, "packageNotFoundError") || any(installing)
}

# The exit code, the message, and the lines of the report.
failure <- function() {
  condition <- cell$condition
  if (inherits(condition, "interrupt")) return(c("130", "interrupted", "Interrupted"))
  if (is.null(condition)) return(c("1", rep(trimws(geterrmessage()), 2L))) # No handler runs on a full stack.
  brief <- function(call) if (is.function(call[[1L]])) "print(x)" else deparse(call, nlines = 1L)
  message <- paste(conditionMessage(condition), collapse = "\n")
  call <- conditionCall(condition)
  if (is.call(call) && identical(call[[1L]], `{`)) call <- NULL
  heading <- if (is.call(call)) paste0("Error in ", brief(call), " : ") else "Error: "
  calls <- Filter(function(call) !is.function(call[[1L]]), cell$calls)
  calls <- vapply(calls, function(call) deparse(call[[1L]], nlines = 1L), "")
  calls <- calls[cumsum(grepl("^(stop|\\.handleSimpleError|(rlang::|cli::)?(cli_)?abort)$", calls)) == 0L]
  if (length(calls) > 12L) calls <- c(calls[1:4], "...", utils::tail(calls, 6L))
  trail <- if (length(calls) > 1L) paste("Calls:", paste(calls, collapse = " -> "))
  iconv(c("1", message, paste0(heading, message), trail), "UTF-8", "UTF-8", sub = "byte")
}

add_library <- function(folder) .libPaths(c(folder, .libPaths()))

# A topic's page as text, or else the structure of the variable.
help_for <- function(name) {
  parts <- strsplit(name, ":::?")[[1L]]
  if (!length(parts)) return("")
  topic <- parts[[length(parts)]]
  package <- if (length(parts) > 1L) parts[[1L]]
  if (is.null(package) && exists(topic, globalenv(), inherits = FALSE)) {
    return(utils::capture.output(utils::str(globalenv()[[topic]], give.attr = FALSE)))
  }
  pages <- do.call(utils::help, list(topic, package = package))
  if (!length(pages)) return("")
  page <- utils:::.getHelpFile(pages[[1L]])
  utils::capture.output(tools::Rd2txt(page, options = list(underline_titles = FALSE)))
}

complete <- function(line) {
  utils:::.assignLinebuffer(line)
  utils:::.assignEnd(nchar(line))
  word <- utils:::.guessTokenFromLine()
  utils:::.completeToken()
  c(word, utils:::.retrieveCompletions())
}

# Each function of a package is unpacked from the disk on its first use. With all of stats and utils unpacked here,
# a cell's every full collection would take half as long again.
unpack_common_functions <- function() {
  for (package in c("base", "grDevices")) eapply(asNamespace(package), force, all.names = TRUE)
  teeth <- datasets::ToothGrowth
  model <- stats::lm(len ~ supp + dose, teeth)
  lines <- utils::capture.output(utils::write.csv(teeth))
  utils::capture.output(
    utils::str(utils::read.csv(text = lines)), summary(teeth), utils::tail(teeth), stats::cor(teeth$len, teeth$dose),
    stats::aggregate(len ~ supp, teeth, stats::sd), summary(model), stats::predict(model, teeth)
  )
}

preload <- function(libraries) {
  # Or each fork would compile them for itself.
  own <- environment(preload)
  for (name in ls(own)) if (typeof(own[[name]]) == "closure") own[[name]] <- compiler::cmpfun(own[[name]])
  preload_hidden(function() {
    unpack_common_functions()
    present <- vapply(c("repr", "IRdisplay", libraries), requireNamespace, TRUE, quietly = TRUE)
    for (value in list(1.5, "warm", utils::head(datasets::iris), diag(2L), table(1L), list(1L))) rich_forms(value)
    if (isTRUE(present["ggplot2"])) warm_up_ggplot()
  })
  suppressWarnings(rm(".Random.seed", envir = globalenv()))
  invisible(gc())
}

# For heap.py: an object of each size that the collector tells apart. Two collections make them old.
samples <- c(new.env(), lapply(2^(3:8), raw))

rehearse <- function() {
  if (!"repr" %in% preloaded$hidden) return()
  unseen(rich_forms(1.5))
}

enter <- function(seed) {
  tempdir(check = TRUE)
  plots$kernel_pid <- Sys.getpid()
  # R would seed itself from the clock and the pid, which is the same in every sandbox.
  set.seed(seed)
  saving$options_at_start <- as.list(.Options)
  # quit() runs this, so that the open plot still comes out.
  reg.finalizer(cell, function(...) end_cell(last = TRUE, ok = FALSE), onexit = TRUE)
}

options(keep.parse.data = FALSE)
