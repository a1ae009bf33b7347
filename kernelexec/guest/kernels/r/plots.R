# R's default device: one PNG a page, in the folder `pages`, which pages.py empties into displays.
#
# A page is written only when it ends, so a cell's end closes the device. The last page is then drawn
# again on a new one, for the next cell to add to.

plots <- new.env()
plots$devices <- 0L
plots$saved <- plots$printed <- list()

page_options <- function() {
  list(
    width = getOption("repr.plot.width", 7), height = getOption("repr.plot.height", 7),
    res = getOption("repr.plot.res", 120), pointsize = getOption("repr.plot.pointsize", 12),
    bg = getOption("repr.plot.bg", "white")
  )
}

# dev.new() passes on only the arguments that are named here.
open_pages <- function(width = NULL, height = NULL, pointsize = NULL, bg = NULL, res = NULL, units = "in") {
  plots$devices <- plots$devices + 1L
  plots$options <- page_options()
  given <- Filter(length, list(width = width, height = height, pointsize = pointsize, bg = bg, res = res))
  plots$settings <- utils::modifyList(c(plots$options, units = units), given)
  # Forked workers count their devices alike, and would overwrite each other's pages.
  worker <- if (identical(Sys.getpid(), plots$kernel_pid)) "" else sprintf("-%07d", Sys.getpid())
  file <- sprintf("%s/%06d-%%06d%s.png", pages, plots$devices, worker)
  do.call(grDevices::png, c(list(file, type = "cairo"), plots$settings))
  grDevices::dev.control("enable") # For dev.copy() and recordPlot().
}

device_file <- function(device = .Device) c(attr(device, "filepath"), "")[[1L]]

own_devices <- function() which(vapply(.Devices, function(device) startsWith(device_file(device), pages), TRUE))

is_on_own_device <- function() startsWith(device_file(), pages)

# Evaluates `work`, and then makes the device that was current so again.
keeping_current_device <- function(work) {
  current <- grDevices::dev.cur()
  on.exit(if (current %in% grDevices::dev.list()) grDevices::dev.set(current))
  work
}

# The file of the current device's latest page.
open_page <- function() utils::tail(list.files(pages, paste0("^", substr(basename(device_file()), 1L, 7L))), 1L)

# For types beside PNG in options(jupyter.plot_mimetypes). pages.py reads them with the page.
write_other_forms <- function() {
  wanted <- getOption("jupyter.plot_mimetypes")
  types <- setdiff(wanted, c("text/plain", "image/png"))
  if (!length(types) || !length(open_page())) return()
  path <- file.path(pages, sub("png$", "json", open_page()))
  plot <- grDevices::recordPlot()
  forms <- keeping_current_device(lapply(repr::mime2repr[types], function(represent) represent(plot)))
  forms <- encode_binary(Filter(length, forms))
  if ("image/png" %in% wanted) forms[["image/png"]] <- "" # The page itself.
  if (length(forms)) writeLines(to_json(forms), path)
}

close_pages <- function() {
  keeping_current_device(for (device in own_devices()) {
    grDevices::dev.set(device)
    write_other_forms()
    grDevices::dev.off()
  })
}

# What has been done on the current device since the last cell's page was drawn on it. NULL on any other page.
steps_since_restored <- function() {
  if (!identical(open_page(), plots$restored$page)) return(NULL)
  steps <- as.list(grDevices::recordPlot()[[1L]])
  steps[seq_along(steps) > plots$restored$steps]
}

end_pages <- function() {
  devices <- own_devices()
  if (!length(devices)) return()
  keeping_current_device({
    if (!is_on_own_device()) grDevices::dev.set(max(devices))
    if (length(devices) == 1L && identical(steps_since_restored(), list())) return()
    if (length(open_page())) plots$last <- list(plot = grDevices::recordPlot(), settings = plots$settings)
  })
  close_pages()
}

# Returns the name of the page, if there was one to draw again.
restore_last_page <- function() {
  last <- plots$last
  plots$last <- NULL
  if (is.null(last)) return(character())
  keeping_current_device({
    do.call(open_pages, last$settings)
    try(suppressWarnings(suppressMessages(grDevices::replayPlot(last$plot))), silent = TRUE)
    plots$restored <- list(page = open_page(), steps = length(grDevices::recordPlot()[[1L]]))
    open_page()
  })
}

# As in IRkernel, a cell's first new plot starts from the default layout, changed only by that cell.
leave_restored_page <- function(steps) {
  close_pages()
  open_pages()
  for (step in steps) {
    arguments <- as.list(step[[2L]])
    routine <- if (inherits(arguments[[1L]], "NativeSymbolInfo")) arguments[[1L]]$name else ""
    if (routine == "C_par") try(suppressWarnings(graphics::par(arguments[[2L]])), silent = TRUE)
    if (routine == "C_layout") do.call(.External.graphics, arguments)
  }
}

before_new_plot <- function(base) {
  if (!is_on_own_device() || (base && graphics::par("new"))) return()
  steps <- steps_since_restored()
  if (!is.null(steps)) return(leave_restored_page(steps))
  if (base && !graphics::par("page")) return()
  if (identical(plots$options, page_options())) return(write_other_forms())
  # A new size applies from the next page, so that the open one can still be drawn on.
  layout <- if (base) graphics::par("mfrow")
  close_pages()
  open_pages()
  if (base) graphics::par(mfrow = layout)
}

follow_plots <- function() {
  if (plots$devices == 0L) return()
  publish("pages", "")
  # More has been drawn on the page than the plot.
  if (length(plots$printed) && is_on_own_device() && length(grid::getNames()) > 1L) plots$printed <- list()
}

# A ggplot that is printed and also saved with ggsave() is one picture. To see that, note which plot
# goes to each page and to each file. The hook runs just before the page begins.
note_ggplot <- function() {
  if (!isNamespaceLoaded("ggplot2")) return()
  frames <- seq_len(sys.nframe())
  frame_of <- function(target) {
    number <- Find(function(n) identical(sys.function(n), target), frames)
    if (length(number)) sys.frame(number)
  }
  plot <- frame_of(utils::getS3method("print", "ggplot2::ggplot", optional = TRUE))$x
  if (is.null(plot)) return()
  plot <- list(plot, ggplot2::theme_get())
  file <- frame_of(ggplot2::ggsave)$filename
  own <- is_on_own_device()
  if (length(file) && grepl("[.]png$", file, ignore.case = TRUE)) {
    plots$saved[[file.path(normalizePath(dirname(file)), basename(file))]] <- plot
  } else if (own || grDevices::dev.cur() == 1L) {
    begun <- if (own) open_page()
    page <- max(0L, as.integer(substr(begun, 8L, 13L))) + 1L
    plots$printed[[sprintf("%06d-%06d.png", plots$devices + !own, page)]] <- plot
  }
}

saved_copy <- function(page) {
  plot <- plots$printed[[page]]
  plots$printed[[page]] <- NULL
  as.character(names(Filter(function(saved) identical(saved, plot), plots$saved)))
}

warm_up_ggplot <- function() {
  # Not on cairo: its threads do not survive a fork.
  grDevices::pdf(NULL)
  base <- ggplot2::ggplot(datasets::iris, ggplot2::aes(Sepal.Length, colour = Species))
  for (round in 1:2) {
    print(base + ggplot2::geom_point(ggplot2::aes(y = Sepal.Width)) + ggplot2::labs(title = "warm"))
    print(base + ggplot2::geom_histogram(bins = 5) + ggplot2::theme_minimal())
  }
  grDevices::dev.off()
  ggplot2::set_last_plot(NULL)
}

options(device = open_pages, jupyter.plot_mimetypes = c("text/plain", "image/png"))
setHook("plot.new", function() if (plots$devices > 0L) publish("pages", ""))
setHook("before.plot.new", function() before_new_plot(base = TRUE))
setHook("before.grid.newpage", function() before_new_plot(base = FALSE))
setHook("before.grid.newpage", note_ggplot)
