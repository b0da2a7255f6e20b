//! Text for people: wrapped to the terminal, in colour only there, and free of anyone else's control characters.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use textwrap::core::display_width;

use crate::{
    cli::{args::ClusterArgs, values},
    model::{command::Command, reason::Notice},
    util::text,
};

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
const COMMAND: Style = AnsiColor::Cyan.on_default();

/// A table's last column goes under its row where it would get less than this.
const NARROWEST_COLUMN: usize = 24;

pub struct Page {
    text: String,
    width: usize,
    cluster: ClusterArgs,
}

fn printable(text: &str) -> String {
    text.replace(text::is_unprintable, " ")
}

impl Page {
    pub fn new(cluster: &ClusterArgs) -> Self {
        let columns = values::variable("COLUMNS").and_then(|columns| columns.parse().ok());
        let terminal = || terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| usize::from(width.0));
        Self { text: String::new(), width: columns.or_else(terminal).unwrap_or(120).max(40), cluster: cluster.clone() }
    }

    fn push(&mut self, style: Style, text: &str) {
        self.text += &format!("{style}{text}{style:#}");
    }

    pub fn blank(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// A paragraph whose later lines line up under the end of `lead`.
    pub fn hanging(&mut self, (lead_style, lead): (Style, &str), style: Style, text: &str) {
        let (lead, text) = (printable(lead), printable(text));
        let indent = display_width(&lead);
        self.push(lead_style, &lead);
        for (number, line) in self.wrap(&text, indent).iter().enumerate() {
            self.text += &" ".repeat(if number == 0 { 0 } else { indent });
            self.push(style, line);
            self.text.push('\n');
        }
    }

    pub fn say(&mut self, indent: usize, style: Style, text: &str) {
        self.hanging((PLAIN, &" ".repeat(indent)), style, text);
    }

    pub fn errors<'a>(&mut self, errors: impl IntoIterator<Item = &'a Notice>) {
        for Notice { reason_code, message, .. } in errors {
            self.hanging((BAD, "Error: "), PLAIN, &format!("[{reason_code}] {message}"));
        }
    }

    pub fn notes(&mut self, warnings: &[Notice]) {
        warnings.iter().for_each(|warning| self.hanging((WARN, "Note: "), PLAIN, &warning.message));
    }

    /// One branch of a tree, with its `note` beside it, or below it along the `stem` where that doesn't fit.
    pub fn branch(&mut self, lead: &str, stem: &str, title: &str, note: &str) {
        self.push(FAINT, lead);
        self.push(STRONG, &printable(title));
        if display_width(&format!("{lead}{title}  {note}")) <= self.width {
            self.text += format!("  {}", printable(note)).trim_end();
            return self.text.push('\n');
        }
        self.text.push('\n');
        let below = format!("{stem}     ");
        for line in self.wrap(&printable(note), display_width(&below)) {
            self.push(FAINT, &below);
            self.text += &(line + "\n");
        }
    }

    /// Names and IDs stay whole, so that they can be copied.
    fn wrap(&self, text: &str, indent: usize) -> Vec<String> {
        let options = textwrap::Options::new(self.width.saturating_sub(indent).max(20));
        let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::wrap(text, options).into_iter().map(Into::into).collect()
    }

    /// A shell comment, so that it can be pasted together with the commands around it.
    pub fn comment(&mut self, indent: usize, style: Style, text: &str) {
        for line in self.wrap(&printable(text), indent + 2) {
            self.say(indent, style, &format!("# {line}"));
        }
    }

    /// A command to paste. It is never wrapped, and has the flags that select this cluster.
    pub fn command(&mut self, indent: usize, command: &Command) {
        self.text += &" ".repeat(indent);
        self.push(COMMAND, &printable(&self.cluster.with_context(command)));
        self.text.push('\n');
    }

    /// Commands to paste, each under its warning.
    pub fn commands(&mut self, indent: usize, commands: &[Command]) {
        for command in commands {
            command.warning.iter().for_each(|warning| self.comment(indent, BAD, warning));
            self.command(indent, command);
        }
    }

    pub fn next(&mut self, indent: usize, command: &Command) {
        self.text += &format!("{}Next:", " ".repeat(indent));
        self.command(1, command);
    }

    /// Aligned columns, of which the last one wraps. `under` may add lines below each row but the header.
    pub fn table(&mut self, header: &[&str], rows: &[(Style, Vec<String>)], mut under: impl FnMut(&mut Self, usize)) {
        let header = (FAINT, header.iter().map(ToString::to_string).collect::<Vec<_>>());
        let all = || std::iter::once(&header).chain(rows);
        let width_of =
            |column| all().filter_map(|(_, cells)| cells.get(column)).map(|cell: &String| display_width(cell)).max();
        let widths: Vec<_> = (0..header.1.len()).filter_map(width_of).collect();
        for (number, (style, cells)) in all().enumerate() {
            let Some((last, cells)) = cells.split_last() else { continue };
            let lead: String = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
            let needed = widths.last().map_or(0, |width| NARROWEST_COLUMN.min(*width));
            let lead_style = if number == 0 { *style } else { PLAIN };
            if !last.is_empty() && display_width(&lead) + needed <= self.width {
                self.hanging((lead_style, &lead), *style, last);
            } else {
                self.push(lead_style, printable(&lead).trim_end());
                self.text.push('\n');
                if number > 0 && !last.is_empty() {
                    self.say(2, *style, last);
                }
            }
            number.checked_sub(1).into_iter().for_each(|row| under(self, row));
        }
    }

    pub fn lines(&self) -> usize {
        self.text.lines().count()
    }

    pub fn finish(self) -> String {
        self.text
    }
}

/// A reader that has closed the pipe has all that it wanted, so a failure to write is no error.
pub fn print(text: &str) {
    try_print("", text);
}

/// Returns whether anyone still reads. `control` reaches the terminal even with `NO_COLOR`.
pub fn try_print(control: &str, text: &str) -> bool {
    let written = std::io::stdout().write_all(control.as_bytes());
    let mut stdout = anstream::stdout().lock();
    written.and_then(|()| stdout.write_all(text.as_bytes())).and_then(|()| stdout.flush()).is_ok()
}

pub fn print_error(error: &Notice) {
    writeln!(anstream::stderr(), "{BAD}error:{BAD:#} [{}] {}", error.reason_code, printable(&error.message)).ok();
}
